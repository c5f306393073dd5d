"""Sparse containers, semirings, and reading files."""

from .csr import Csr
from .files import read_graph
from .semiring import Semiring
