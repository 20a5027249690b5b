"""Running kernels on an NVIDIA GPU."""
