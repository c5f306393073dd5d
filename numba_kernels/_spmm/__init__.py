"""Blocked-ELL matrices and their products."""

from .api import sddmm, spmm
from .container import BlockedEll
