"""Building blocks for kernels. docs/device.md and docs/blocks.md describe them."""

from .._compiler import (
    RegisterArray,
    ceil_div,
    convert,
    device_function,
    make_array,
    register_array,
    rolled_range,
    static,
    static_range,
    struct,
)
from ..ptx import fence_proxy_async, tma_store_wait
from ._csr import CsrMatrix, csr_key
from ._fragments import ACCUMULATOR, load_a, load_b, mma, mma_tiles, narrow
from ._held_output import HeldOutput
from ._launcher import launch, schedule, staged, tma_tensor
from ._matrix import Matrix
from ._numbers import Divisor, multiply_add, nearest_tf32
from ._output import Output
from ._output_tile import OutputTile
from ._overlap import launch_dependents, wait_for_prerequisites
from ._pipeline import multistage_mainloop
from ._reductions import (
    binary_search,
    lower_bound,
    row_max,
    row_sum,
    shuffle,
    shuffle_xor,
    warp_max,
    warp_prefix_sum,
    warp_sum,
    warp_upper_bound,
)
from ._ring import PipelineState, Ring
from ._schedule import Schedule
from ._shared_plan import SharedPlan
from ._staged_output import StagedOutput
from ._static_memory import output_tile, shared_tile, shared_tiles
from ._steps import fetch_tile, load_tiles, scale_rows, store_tiles
from ._tiles import SharedTile, SharedTiles, commit_fetches, fetch_chunk, tile_over, wait_fetches
from ._tilings import FmaTiling, MmaTiling
from ._tma import RaggedTensor, TmaTensor
from ._turned_output import TurnedOutput
from ._warpgroups import (
    Roles,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_async_narrowed,
    wgmma_async_picked,
    wgmma_descriptor,
    wgmma_issue,
    wgmma_wait,
    wgmma_wait_for,
)

__all__ = [
    "ACCUMULATOR",
    "CsrMatrix",
    "Divisor",
    "FmaTiling",
    "HeldOutput",
    "Matrix",
    "MmaTiling",
    "Output",
    "OutputTile",
    "PipelineState",
    "RaggedTensor",
    "RegisterArray",
    "Ring",
    "Roles",
    "Schedule",
    "SharedPlan",
    "SharedTile",
    "SharedTiles",
    "StagedOutput",
    "TmaTensor",
    "TurnedOutput",
    "binary_search",
    "ceil_div",
    "commit_fetches",
    "convert",
    "csr_key",
    "device_function",
    "fence_proxy_async",
    "fetch_chunk",
    "fetch_tile",
    "launch",
    "launch_dependents",
    "load_a",
    "load_b",
    "load_tiles",
    "lower_bound",
    "make_array",
    "mma",
    "mma_tiles",
    "multiply_add",
    "multistage_mainloop",
    "narrow",
    "nearest_tf32",
    "output_tile",
    "register_array",
    "rolled_range",
    "row_max",
    "row_sum",
    "scale_rows",
    "schedule",
    "shared_tile",
    "shared_tiles",
    "shuffle",
    "shuffle_xor",
    "staged",
    "static",
    "static_range",
    "store_tiles",
    "struct",
    "tile_over",
    "tma_store_wait",
    "tma_tensor",
    "wait_fetches",
    "wait_for_prerequisites",
    "warp_max",
    "warp_prefix_sum",
    "warp_sum",
    "warp_upper_bound",
    "wgmma_async",
    "wgmma_async_from_registers",
    "wgmma_async_narrowed",
    "wgmma_async_picked",
    "wgmma_descriptor",
    "wgmma_issue",
    "wgmma_wait",
    "wgmma_wait_for",
]

# Released names, which go on working.
TiledMatrix = TmaTensor
tiled = tma_tensor
fence_async = fence_proxy_async
wait_stores = tma_store_wait
start_product = wgmma_async
start_product_of_registers = wgmma_async_from_registers
wait_products = wgmma_wait
finish_products = wgmma_wait_for
