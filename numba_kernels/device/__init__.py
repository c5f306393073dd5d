"""Building blocks for kernels. docs/device.md describes them."""

from .._compiler import static_range
from ..ptx import make_array, register_array
from ._fragments import mma
from ._ring import Ring
from ._schedule import Schedule
from ._shared_plan import SharedPlan
from ._staged_output import StagedOutput
from ._tiles import SharedTile
from ._tma import TiledMatrix
from ._warpgroups import Roles, finish_products, start_product, start_product_of_registers, wait_products

__all__ = [
    "Ring",
    "Roles",
    "Schedule",
    "SharedPlan",
    "SharedTile",
    "StagedOutput",
    "TiledMatrix",
    "finish_products",
    "make_array",
    "mma",
    "register_array",
    "start_product",
    "start_product_of_registers",
    "static_range",
    "wait_products",
]
