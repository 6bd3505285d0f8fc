"""The graph form that every stage reads and writes."""
