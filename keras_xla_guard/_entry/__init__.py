"""The public entry points: thin adapters over one guarded function."""
