"""The operations as graphs of Dask tasks, each of which makes a one-process call on blocks."""

from .attention import attention
from .masked import masked_spgemm
from .spmm import spmm
from .triangles import triangle_count
