"""What users call: `jit`, the eager functions, `trace` and `Reducer`."""
