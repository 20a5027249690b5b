"""From a graph to kernels, and the program that orders them."""
