"""The dense product."""

from .api import matmul
from .grouped import grouped_matmul
