"""Stage 5: from a partition to functions that run."""
