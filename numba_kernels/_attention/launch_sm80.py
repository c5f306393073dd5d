"""The launches of the kernels that every GPU runs."""

import math
from typing import Any

from .._compiler import ceil_div
from .._dtypes import complex128, int32
from .._runtime import Call, Tensor, as_int32, maximum
from ..device._arguments import matrix_of
from . import config_sm80
from .config import Run
from .kernels.backward_scalar import ScalarOperands, attention_backward_scalar
from .kernels.backward_sm80 import BackwardOperands, attention_backward_mma
from .kernels.dq_sm80 import DQ_ROWS, attention_dq
from .kernels.forward_scalar import attention_scalar
from .kernels.forward_sm80 import attention_mma
from .kernels.scheduler import AttentionParams
from .kernels.sections import Sections
from .launch import Launcher
from .split_kv import PackedHeads


def _align_inputs(launcher: Launcher) -> None:
    for name in ("q", "k", "v", "dout"):
        if name in launcher.tensors:
            launcher.tensors[name] = launcher.call.with_aligned_rows(
                launcher.tensors[name], launcher.request.dtype
            )


def _sections(call: Call, params: AttentionParams, count: int, head_bytes: int) -> Sections:
    """For a grid of `count` blocks, where those of one head all read the same `head_bytes`."""
    tiles = params.tiles.value.item() * params.num_splits.value.item()
    heads = config_sm80.section_heads(count // tiles, head_bytes, call.multiprocessors)
    return Sections(as_int32(heads), as_int32(tiles))


def _launch(call: Call, kernel: Any, count: int, tiling: Any, *args: Any, blocks_per_sm: int = 1) -> None:
    call.launch(kernel, (tiling, *args), count, tiling.threads, tiling.shared_bytes, blocks_per_sm)


def _tile_side(launcher: Launcher) -> int:
    return config_sm80.tile_side(maximum(launcher.queries, launcher.keys))


def _suits_128_rows(launcher: Launcher) -> bool:
    """Such tiles leave no registers for options or pages, and must still fill the GPU."""
    if not launcher.is_plain or launcher.features.paged or launcher.queries <= 64:
        return False
    heads = (1 if launcher.features.varlen else launcher.sequences) * launcher.heads
    return heads * ceil_div(launcher.queries, 128) >= launcher.call.multiprocessors


def forward(launcher: Launcher) -> None:
    call, request = launcher.call, launcher.request
    dims, side = (
        (launcher.dim, launcher.value_dim),
        128 if _suits_128_rows(launcher) else _tile_side(launcher),
    )
    if not (tiling := config_sm80.mma_tiling(request.dtype, request.tf32, *dims, side, call.arch)):
        scalar = config_sm80.scalar_tiling(launcher.dtype, launcher.value_dim, request.tf32, backward=False)
        _forward(launcher, attention_scalar, scalar)
        return
    _align_inputs(launcher)
    if side < 128 and (num_splits := _packed_splits(launcher, tiling)):
        _forward_packed(launcher, tiling, num_splits)
    else:
        _forward(launcher, attention_mma, tiling)


def _forward(launcher: Launcher, kernel: Any, tiling: Any) -> None:
    stores_lse, slices = "lse" in launcher.tensors, max(ceil_div(launcher.value_dim, tiling.value_dim), 1)
    params, count = launcher.params(tiling.queries, slices, stores_lse=stores_lse)
    inputs = launcher.matrix("q"), launcher.keys_matrix("k"), launcher.keys_matrix("v")
    results = launcher.output("out"), launcher.matrix("lse" if stores_lse else "out")
    head_bytes = launcher.keys * (launcher.dim + launcher.value_dim) * launcher.request.dtype.itemsize
    sections = _sections(launcher.call, params, count, head_bytes)
    _launch(launcher.call, kernel, count, tiling, params, *inputs, *results, sections)


def _packed_splits(launcher: Launcher, tiling: config_sm80.ForwardTiling) -> int:
    """The splits of the keys, if few queries are faster with a group's heads packed into tiles. Else 0."""
    is_sliced = launcher.value_dim > tiling.value_dim
    if launcher.features.varlen or is_sliced or 4 * launcher.queries > launcher.reach:
        return 0
    rows, packed_rows = (ceil_div(heads * launcher.queries, tiling.queries) for heads in (1, launcher.group))
    tiles = maximum(launcher.sequences * launcher.key_heads * packed_rows, 1)
    splits = config_sm80.num_splits(tiles, launcher.reach, tiling.keys, launcher.call.multiprocessors)
    return splits if splits > 1 or 2 * packed_rows <= launcher.group * rows else 0


def _forward_packed(launcher: Launcher, tiling: config_sm80.ForwardTiling, num_splits: int) -> None:
    """A mask's plan goes by queries, not by packed rows, so the blocks probe instead."""
    heads, probes = PackedHeads(launcher, num_splits), bool(launcher.features.mask)
    params, count = launcher.params(
        tiling.queries, num_splits, packed=True, planned=False, probes=probes, stores_lse=heads.stores_lse
    )
    inputs = matrix_of(heads.q), launcher.keys_matrix("k"), launcher.keys_matrix("v")
    results = launcher.output_to(heads.out), matrix_of(heads.lse)
    in_order = Sections(as_int32(1), as_int32(1))
    _launch(launcher.call, attention_mma, count, tiling, params, *inputs, *results, in_order)
    heads.merge()


def group_splits(launcher: Launcher) -> int:
    return launcher.group_splits(64, 4 * launcher.call.multiprocessors)


def backward(launcher: Launcher, stats: Tensor, dbias: Tensor | None, ordered: bool) -> None:
    """With `ordered`, the gradients must have the same bits in every run."""
    call, request = launcher.call, launcher.request
    dims = launcher.dim, launcher.value_dim
    tiling = config_sm80.backward_tiling(
        request.dtype, request.tf32, *dims, _tile_side(launcher), launcher.is_plain, ordered, call.arch
    )
    if tiling:
        _backward_mma(launcher, tiling, stats, dbias)
    else:
        _backward_scalar(launcher, False, stats, dbias)
        _backward_scalar(launcher, True, stats, None)


def _backward_mma(
    launcher: Launcher, tiling: config_sm80.BackwardTiling, stats: Tensor, dbias: Tensor | None
) -> None:
    call, dtype = launcher.call, launcher.dtype
    _align_inputs(launcher)
    params, count = launcher.params(
        tiling.keys, 1, by_keys=True, one_pass=True, stores_dbias=dbias is not None
    )
    shape = (*launcher.tensors["q"].shape[:2], ceil_div(launcher.queries, 8) * 8, tiling.dim)
    nbytes = math.prod(shape) * dtype.itemsize
    # One launch clears both, 16 bytes to a thread.
    zeros = call.zeros(nbytes // 16 + ceil_div(1 + count, 4), complex128)
    sums = matrix_of(launcher.batched(zeros.restrided(shape, None, 0, dtype)))
    counters = zeros.restrided((1 + count,), None, nbytes, int32)
    inputs: Any = (*map(launcher.matrix, ("q", "dout", "k", "v")), matrix_of(stats), sums, counters)
    query_bytes = (tiling.dim + tiling.value_dim) * tiling.dtype.itemsize + tiling.dim * dtype.itemsize
    sections = _sections(call, params, count, launcher.queries * query_bytes)
    operands = BackwardOperands(*inputs, *launcher.gradients(True, dbias))
    _launch(
        call,
        attention_backward_mma,
        count,
        tiling,
        params,
        operands,
        sections,
        blocks_per_sm=tiling.blocks_per_sm,
    )

    params, count = launcher.params(DQ_ROWS, 1)
    slices, dq = Run(math.gcd(tiling.dim, 64), dtype), launcher.output("dq", launcher.request.scale)
    call.launch(attention_dq, (slices, params, sums, dq), count, 2 * DQ_ROWS)


def _backward_scalar(launcher: Launcher, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    width = launcher.widest(by_keys)
    tiling = config_sm80.scalar_tiling(launcher.dtype, width, launcher.request.tf32, backward=True)
    params, count = launcher.params(
        tiling.queries, ceil_div(width, tiling.value_dim), by_keys=by_keys, stores_dbias=dbias is not None
    )
    inputs: Any = (*map(launcher.matrix, ("q", "dout", "k", "v")), matrix_of(stats))
    operands = ScalarOperands(*inputs, *launcher.gradients(by_keys, dbias))
    _launch(launcher.call, attention_backward_scalar, count, tiling, params, operands)
