"""Stage 5: regions become XLA functions, inside one function for the whole step."""
