"""The kernels of sparse matrices: checks, sorting and prefix sums."""
