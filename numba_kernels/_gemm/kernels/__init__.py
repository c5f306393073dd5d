"""The kernels of the dense product."""
