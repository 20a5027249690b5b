"""Code and arrays to arrays. Imports neither the compiler nor TVM."""
