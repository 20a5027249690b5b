"""Running kernels on the host."""
