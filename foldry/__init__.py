"""Fused kernels for array code with reductions."""
