"""Which plan is fastest: the candidates, their timing on real steps, and the memory of it."""
