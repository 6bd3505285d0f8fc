"""Carries regions as HLO to a machine with a GPU and JAX, but no TensorFlow. See docs/gpu.md."""
