"""The kernels of the masked sparse product."""
