"""Building blocks for kernels. The public ones work in any `@cuda.jit` kernel, launched Numba's usual way."""

from .._compiler import static_range
from ..ptx import make_array, register_array
from ._fragments import mma

__all__ = ["make_array", "mma", "register_array", "static_range"]
