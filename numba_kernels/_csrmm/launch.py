"""From a product of a CSR matrix to its launches."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32
from .._runtime import Call, Tensor, as_int32, maximum, minimum, prepared
from .._sparse.semiring import CompiledSemiring
from ..device._arguments import matrix_of
from ..device._csr import CsrMatrix
from . import config
from .config import ROWS_PER_WARP, WARPS, Options, SpmmConfig
from .kernels.first_rows import FirstRows, csr_spmm_start, find_first_rows
from .kernels.product import CsrProduct
from .kernels.rows import csr_spmm_rows
from .kernels.sddmm import csr_sddmm, csr_sddmm_few
from .kernels.tiles import Carries, Tiles, csr_spmm_finish, csr_spmm_tiles
from .kernels.vector import csr_spmv_tiles


@dataclass
class Operands:
    """All are where the backend computes. The dense ones have two axes, and the scalars the sums' type."""

    a: CsrMatrix
    b: Tensor
    out: Tensor
    mask: Tensor | None
    identity: Any
    alpha: Any
    beta: Any

    _read_by_fields = (
        "a",
        "b",
        "out",
        "mask",
        "identity",
        "alpha",
        "beta",
    )  # so the scalars keep their types


def _by_rows(call: Call, tensor: Tensor) -> Tensor:
    is_by_rows = tensor.shape[1] <= 1 or tensor.steps[1] == 1
    return tensor if is_by_rows else call.packed(tensor, tensor.dtype)


def _product(chosen: SpmmConfig, operands: Operands, first: int, last: int) -> CsrProduct:
    """For B's columns from `first` to `last`."""
    a, out, scalars = operands.a, operands.out, (operands.identity, operands.alpha, operands.beta)
    right, result, selected = (
        matrix_of(each.part(first, last, 1)) for each in (operands.b, out, operands.mask or out)
    )
    return CsrProduct(chosen, a, as_int32(a.columns.size), right, result, selected, *scalars)


def _launch(call: Call, kernel: Any, warps: int, product: CsrProduct, *args: Any, **named: Any) -> None:
    """So many warps for each strip. The strips go one after the other, so the cache serves one at a time."""
    blocks, strips = ceil_div(warps, WARPS), ceil_div(product.out.cols.item(), product.config.strip)
    call.launch(kernel, (product, *args, as_int32(blocks)), blocks * strips, 32 * WARPS, **named)


def _first_rows(call: Call, entries: int, size: int) -> FirstRows:
    tiles = ceil_div(entries, size)
    return FirstRows(call.empty((tiles + 1,), int32), as_int32(tiles), as_int32(size.bit_length() - 1))


@prepared
def spmm(call: Call, ring: CompiledSemiring, options: Options, operands: Operands) -> None:
    operands = replace(operands, b=_by_rows(call, operands.b))
    chosen = config.spmm_config(ring, options, operands.b, operands.out)
    (rows, cols), entries = operands.out.shape, operands.a.columns.size
    if not ring.reorder or entries <= config.FEW:
        _launch(call, csr_spmm_rows, ceil_div(rows, chosen.subwarps), _product(chosen, operands, 0, cols))
        return
    strips = ceil_div(cols, chosen.strip)
    size = config.spmm_tile_size(chosen, entries, strips, call.multiprocessors)
    count = ceil_div(entries, size)
    panel = chosen.strip * maximum(config.CARRY_BYTES // (2 * count * chosen.strip * ring.dtype.itemsize), 1)
    width = minimum(panel, cols)
    leads, tails = (Carries(call.empty((count, width), ring.dtype), as_int32(width)) for _ in range(2))
    firsts, kernel = _first_rows(call, entries, size), csr_spmv_tiles if chosen.is_vector else csr_spmm_tiles
    tiles = Tiles(as_int32(count), as_int32(size), firsts.rows, call.empty((count,), int32), leads, tails)
    for number in range(ceil_div(cols, panel)):
        product = _product(chosen, operands, number * panel, minimum(number * panel + panel, cols))
        limits = {"shared_bytes": WARPS * chosen.warp_bytes, "blocks_per_sm": chosen.blocks_per_sm}
        _launch(call, csr_spmm_start, ceil_div(rows, ROWS_PER_WARP), product, firsts)
        _launch(call, kernel, count, product, tiles, overlaps=True, **limits)
        _launch(call, csr_spmm_finish, ceil_div(count, chosen.subwarps), product, tiles, overlaps=True)


@prepared
def sddmm(call: Call, dtype: np.dtype, tf32: bool, out: CsrMatrix, x: Tensor, y: Tensor) -> None:
    x, y, entries = _by_rows(call, x), _by_rows(call, y), out.columns.size
    chosen, factors = config.sddmm_config(dtype, tf32, x, y), (matrix_of(x), matrix_of(y))
    if config.samples_few(chosen, entries, x.shape[1]):
        call.each(csr_sddmm_few, entries * chosen.lanes, chosen, out, as_int32(entries), *factors)
        return
    size = config.tile_size(entries, 1, 32, call.multiprocessors)
    call.each(find_first_rows, out.count.item(), firsts := _first_rows(call, entries, size), out)
    args = chosen, out, as_int32(entries), as_int32(size), firsts.rows, *factors
    blocks, is_light = ceil_div(entries, WARPS * size), chosen.piece * dtype.itemsize <= 16
    call.launch(csr_sddmm, args, blocks, 32 * WARPS, blocks_per_sm=5 if is_light else 3, overlaps=True)
