"""Building blocks for kernels. docs/device.md describes them."""

from .._compiler import static_range
from ..ptx import fence_async, make_array, register_array, wait_stores
from ._fragments import mma
from ._launcher import launch, schedule, staged, tma_tensor
from ._output_tile import OutputTile
from ._reductions import row_max, row_sum, warp_max, warp_sum
from ._ring import Ring
from ._schedule import Schedule
from ._shared_plan import SharedPlan
from ._staged_output import StagedOutput
from ._static_memory import output_tile, shared_tile, shared_tiles
from ._steps import fetch_tile, load_a, load_b, load_tiles, mma_tiles, scale_rows, store_tiles
from ._tiles import SharedTile, commit_fetches, wait_fetches
from ._tma import TmaTensor
from ._warpgroups import Roles, wgmma_async, wgmma_async_from_registers, wgmma_wait, wgmma_wait_for

__all__ = [
    "OutputTile",
    "Ring",
    "Roles",
    "Schedule",
    "SharedPlan",
    "SharedTile",
    "StagedOutput",
    "TmaTensor",
    "commit_fetches",
    "fence_async",
    "fetch_tile",
    "launch",
    "load_a",
    "load_b",
    "load_tiles",
    "make_array",
    "mma",
    "mma_tiles",
    "output_tile",
    "register_array",
    "row_max",
    "row_sum",
    "scale_rows",
    "schedule",
    "shared_tile",
    "shared_tiles",
    "staged",
    "static_range",
    "store_tiles",
    "tma_tensor",
    "wait_fetches",
    "wait_stores",
    "warp_max",
    "warp_sum",
    "wgmma_async",
    "wgmma_async_from_registers",
    "wgmma_wait",
    "wgmma_wait_for",
]

# Released names, which go on working.
TiledMatrix = TmaTensor
tiled = tma_tensor
start_product = wgmma_async
start_product_of_registers = wgmma_async_from_registers
wait_products = wgmma_wait
finish_products = wgmma_wait_for
