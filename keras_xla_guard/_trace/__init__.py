"""Stage 1: from a traced TensorFlow function to one flat graph."""
