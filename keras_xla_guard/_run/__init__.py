"""Drives the stages, and runs the steps."""
