"""Blocked-ELL times dense."""

from .._sparse import BlockedEll
from .api import spmm

BlockedEll._product = spmm
