"""From a sampled product to its launches."""

from typing import Any

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import Call, Product, Result, Tensor, as_int32, if_less, minimum, suits_tensor_map
from ..device._arguments import can_stage, divisor_of, held_output_of, matrix_of, output_of, tma_tensor_of
from . import config, config_sm90
from .copies import in_chunks_of_blocks
from .kernels.entries import round_to_tf32
from .kernels.sddmm_sm80 import sddmm_tiles
from .kernels.sddmm_sm90 import SampleScheduler, sddmm_wgmma
from .pattern import Facts

_SHALLOWEST = 16  # for `wgmma`, which multiplies so much at a time


def sddmm(
    call: Call, product: Product, facts: Facts, x: Tensor, y: Tensor, values: Tensor, index: Tensor,
    with_sums: bool,
) -> list[Result]:  # fmt: skip
    """Gives the sums of x's rows, if they are wanted and the kernel can form them."""
    on_tensor_cores = config.has_mma(product.factors, product.tf32, call.arch)
    dtype = product.factors if on_tensor_cores else product.accumulator
    if product.tf32 and not on_tensor_cores:
        x, y = _rounded(call, x), _rounded(call, y)
    (x, x_by_rows), (y, y_by_rows) = (
        in_chunks_of_blocks(call, factor, dtype, facts.size) for factor in (x, y)
    )
    if not y_by_rows and _gains_from_transposing(facts, dtype.itemsize):
        y, y_by_rows = call.with_aligned_rows(y, dtype), True
    has_type = dtype in _dtypes.HALVES or (product.tf32 and x_by_rows and y_by_rows)
    has_shape = facts.size % 16 == 0 and x.shape[1] >= _SHALLOWEST and facts.blocks
    lines = x if x_by_rows else x.transposed(), y if y_by_rows else y.transposed()
    args = call, product, facts, x, y, (x_by_rows, y_by_rows), values, index
    if not (call.arch.has_wgmma and has_type and has_shape and all(map(suits_tensor_map, lines))):
        _tiles(*args)
        return []
    sums = [Result(call, facts.shape[:1], dtype)] if with_sums and dtype in _dtypes.HALVES else []
    _wgmma(*args, tuple(each.tensor for each in sums))
    return sums


def _gains_from_transposing(facts: Facts, itemsize: int) -> bool:
    """By columns, a small block's rows of y are too short a line for any copy. It pays if they are reused."""
    return facts.size * itemsize <= 32 and facts.blocks * facts.size >= 8 * facts.shape[1]


def _rounded(call: Call, factor: Tensor) -> Tensor:
    copy = call.empty(factor.shape, _dtypes.float32)
    call.each(round_to_tf32, copy.size, matrix_of(factor), matrix_of(copy))
    return copy


def _wgmma(
    call: Call, product: Product, facts: Facts, x: Tensor, y: Tensor, by_rows: tuple[bool, bool],
    values: Tensor, index: Tensor, sums: tuple[Tensor, ...],
) -> None:  # fmt: skip
    staged, sms = (
        values.dtype if values.dtype in _dtypes.HALVES and can_stage(values) else None,
        call.multiprocessors,
    )
    chosen = config_sm90.sddmm_config(facts.size, values.shape, x.shape[1], x.dtype, by_rows, staged, sms)
    strips, steps = ceil_div(values.shape[1], chosen.cols), ceil_div(x.shape[1], chosen.depth)
    tiles = values.shape[0] // chosen.rows * strips
    if tiles >= 2**31 - 2**16:
        raise ValueError(f"the result has {tiles:,} tiles; expected fewer than 2 ** 31")
    counts = as_int32(tiles), divisor_of(strips), as_int32(steps)
    pattern = facts.stored_blocks(index), matrix_of(facts.table(index))
    scheduler = SampleScheduler(chosen, *counts, *pattern, as_int32(x.shape[0]), as_int32(y.shape[0]), sums)
    out: Any = output_of(values.transposed(), product.alpha, product.beta)
    args = (
        chosen,
        scheduler,
        tma_tensor_of(x, chosen.x_tiles.layout, tf32=product.tf32),
        tma_tensor_of(y, chosen.y_tiles.layout, tf32=product.tf32),
        held_output_of(out, chosen.staging) if chosen.staging else out,
    )
    # Where many long tiles are only padding, the GPU's own dealing of blocks balances them better.
    staying = minimum(tiles, sms)
    blocks = if_less(
        4 * facts.blocks * facts.size**2, 3 * values.size, if_less(steps, 16, staying, tiles), staying
    )
    call.launch(sddmm_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)


def _tiles(
    call: Call, product: Product, facts: Facts, x: Tensor, y: Tensor, by_rows: tuple[bool, bool],
    values: Tensor, index: Tensor,
) -> None:  # fmt: skip
    if values.size != facts.blocks * facts.size**2:
        call.clear(values)
    tiling = config.sddmm_tiling(x.dtype, product.tf32, facts.size, *by_rows, call.arch)
    stores = config.sddmm_stores(tiling, facts.size, values.dtype)
    strips = ceil_div(facts.longest * facts.size, tiling.cols)
    pattern = config.Gathering(facts.size), facts.stored_blocks(index)
    args = tiling, stores, *pattern, as_int32(strips), *map(matrix_of, (x, y, values))
    blocks = facts.block_rows * ceil_div(facts.size, tiling.rows) * strips
    call.launch(sddmm_tiles, args, blocks, tiling.threads, max(tiling.shared_bytes, stores.layout.nbytes))
