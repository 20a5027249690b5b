"""Lowers kernels to tile programs for Ascend, and prints those as HIVM MLIR."""
