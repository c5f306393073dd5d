"""The kernels of CSR times dense, and of the sampled product."""
