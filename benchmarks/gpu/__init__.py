"""Carries regions as HLO to a GPU machine with JAX but no TensorFlow. See docs/testing.md."""
