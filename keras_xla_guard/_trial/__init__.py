"""Stage 6: runs regions on copies of their variables, before any step depends on them."""
