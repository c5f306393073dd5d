"""The kernels of the Blocked-ELL products."""
