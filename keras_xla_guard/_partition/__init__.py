"""Stage 4: the fewest, largest XLA regions, as plain data."""
