"""A SavedModel that keeps the XLA regions."""
