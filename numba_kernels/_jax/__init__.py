"""The operations as functions that JAX can transform. `numba_kernels.jax` is their public face."""
