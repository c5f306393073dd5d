"""The kernels of the graph functions."""
