"""Stage 3: the form of a region that XLA takes."""
