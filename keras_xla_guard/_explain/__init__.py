"""A dry run of one step: its report, and the compiler's output for its regions."""
