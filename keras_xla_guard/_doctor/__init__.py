"""Checks that XLA, and the guard, work on this machine."""
