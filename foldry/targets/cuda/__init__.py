"""CUDA C through TVM, compiled by NVRTC."""
