"""What the form of a traced program shows, though floating point would lose it."""
