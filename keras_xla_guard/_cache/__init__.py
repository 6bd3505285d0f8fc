"""Keeps plans and machine code for later models and later processes."""
