"""The ways to run a step. Each is an `Executor`, and some wrap another."""
