"""Carries the scheduler's work out, takes each step to its function, and reports what happens."""
