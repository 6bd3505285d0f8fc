"""Stage 7: runs each step on the best plan so far, and decides what to compile next."""
