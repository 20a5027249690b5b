"""Graphs to kernels: the IR, reducers, fusion and loop nests. Knows no target."""
