"""The kernels of the sparse products."""
