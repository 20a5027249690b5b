"""Kernels and schedules to code. The only package that imports TVM, and only when it compiles."""
