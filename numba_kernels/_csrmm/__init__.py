"""CSR times dense with any semiring, and the sampled product."""

from .api import multiply, sddmm, spmm
