"""Compares every op that XLA has with its plain kernel, on hard values."""
