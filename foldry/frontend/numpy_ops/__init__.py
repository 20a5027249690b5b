"""NumPy's functions, written in the IR."""
