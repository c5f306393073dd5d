"""The dense product."""

from .api import matmul
