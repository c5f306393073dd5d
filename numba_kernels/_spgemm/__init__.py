"""Sparse times sparse: the full product, and the masked one."""

from .api import masked_spgemm, spgemm
from .config import config_of
from .launch import masked_values
