"""Trains around every built-in Keras class, plain and guarded: `python -m benchmarks.sweep`."""
