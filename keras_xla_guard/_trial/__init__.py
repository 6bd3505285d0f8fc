"""Stage 6: try regions on copies before a real step uses them."""
