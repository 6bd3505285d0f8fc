"""Stage 3: replaces ops with equivalents that XLA takes."""
