"""The rewrite rules, one module for each family. Every module here is loaded."""
