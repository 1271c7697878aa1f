"""Stan's operators, functions and distributions, on values with lanes."""
