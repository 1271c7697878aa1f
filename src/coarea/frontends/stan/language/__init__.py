"""Read Stan source into a syntax tree."""
