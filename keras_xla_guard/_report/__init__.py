"""Findings as data, text and HTML. Imports no stage, and not TensorFlow."""
