"""Scripts that show, without this package, an op that XLA has got wrong or refused."""
