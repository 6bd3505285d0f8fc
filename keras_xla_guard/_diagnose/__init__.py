"""Stage 2: which ops XLA cannot or must not take, and why."""
