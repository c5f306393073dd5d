"""The operations under `jax.jit`, `grad` and `vmap`, on XLA's own buffers and stream."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("numba_kernels.jax needs JAX: pip install jax", name=error.name) from error

from ._jax.attention import attention
from ._jax.matmul import matmul
from ._jax.spmm import spmm

__all__ = ["attention", "matmul", "spmm"]
