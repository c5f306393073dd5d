"""Blocked-ELL times dense."""

from .api import spmm
