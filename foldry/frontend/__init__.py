"""User code to graphs: the NumPy tracer, `jit` and the eager functions."""
