"""The launches of the Hopper kernels."""

import math
from typing import Any

from .._compiler import ceil_div
from .._dtypes import float32, int32
from .._runtime import Tensor, as_int32, if_less, maximum, minimum
from ..device._arguments import divisor_of, matrix_of, ragged_tensor_of
from ..device._tiles import Tiles
from . import config_sm90
from .config import TileQueue
from .config_sm90 import OnePassConfig, rounded
from .kernels.backward_sm90 import TmaOperands, attention_backward_wgmma
from .kernels.dq_sm90 import DqSums, finish_dq
from .kernels.forward_sm90 import attention_wgmma
from .kernels.one_pass_sm90 import attention_one_pass_wgmma
from .kernels.paged import TmaPages
from .kernels.scheduler import AttentionParams, TileScheduler
from .kernels.tickets import SORTED_TOGETHER, clear_counters, order_sequences
from .launch import Launcher
from .split_kv import PackedHeads, packs_in_place

_SECTION = 256  # tiles, whose keys and values take about a third of the L2 cache
_LONG = 512  # the mean length from which packed sequences gain by tiles of 192 queries


def _run(
    launcher: Launcher, kernel: Any, config: Any, params: AttentionParams, count: int, *args: Any
) -> None:
    """Launch a persistent block on each multiprocessor, to work through `count` tiles."""
    call, scheduler = launcher.call, _scheduler(launcher, config.queue, params, count)
    blocks, threads = minimum(count, call.multiprocessors), config.roles.threads
    call.launch(
        kernel, (config, params, scheduler, *args), blocks, threads, config.shared_bytes, overlaps=True
    )


def _scheduler(launcher: Launcher, queue: TileQueue, params: AttentionParams, count: int) -> TileScheduler:
    call, features = launcher.call, params.features
    slanted = (features.has_left != features.has_right or features.planned) and not features.packed
    slanted |= features.one_pass  # the tiles of a head follow each other, and should not start together
    uneven = bool((slanted or features.has_lengths) and count > call.multiprocessors)
    draws = features.varlen or features.one_pass or uneven
    table = launcher.tensors["q"].restrided((1,), None, 0, int32)  # never looked at
    if features.varlen:
        table = call.empty((2 * launcher.sequences + 2,), int32)
        args = features, table, launcher.extents, params.sequences, as_int32(queue.rows), params.tiles.value
        call.launch(order_sequences, args, minimum(count, 1), SORTED_TOGETHER, overlaps=True)
    elif draws:
        table = call.empty((1,), int32)
        call.each(clear_counters, 1, table, as_int32(1), overlaps=True)
    # Few queries on many keys differ little in cost, and had better share their head's keys in the cache.
    section = if_less(2 * launcher.queries, launcher.keys, 0, _SECTION) if slanted else 0
    return TileScheduler(queue, as_int32(count), as_int32(section), as_int32(int(draws)), table)


def _by_tma(launcher: Launcher, name: str, tiles: Tiles) -> Any:
    return launcher.for_tma(launcher.batched(launcher.tensors[name]), tiles.layout)


def _streamed(launcher: Launcher, name: str, tiles: Tiles, loaders: int) -> Any:
    """k or v, which may lie in pages."""
    if not launcher.features.paged:
        return _by_tma(launcher, name, tiles)
    cache = launcher.tensors[name]
    pages = ragged_tensor_of(cache, tiles.layout, tiles.layout.rows // loaders)
    table = matrix_of(launcher.tensors["page_table"])
    return TmaPages(pages.boxes, pages, table, divisor_of(cache.shape[2]), as_int32(0))


def forward(launcher: Launcher) -> None:
    features, dim, value_dim = launcher.features, rounded(launcher.dim), rounded(launcher.value_dim)
    plain = not launcher.changes_scores
    keys = config_sm90.forward_keys(dim, value_dim, plain, not (features.mask or features.paged))
    loaders = keys // math.gcd(keys, int(launcher.tensors["k"].shape[2])) if features.paged else 1
    num_splits, apart = _packed_splits(launcher, keys)
    # With narrow heads the exponentials are the limit, and a third warpgroup keeps them busy.
    tall = max(dim, value_dim) <= 64 and launcher.is_plain and not num_splits and _suits_192_rows(launcher)
    rows = 192 if tall else 128
    config = config_sm90.forward_config(launcher.request.dtype, dim, value_dim, rows, keys, loaders)
    k, v = (
        _streamed(launcher, "k", config.k_tiles, loaders),
        _streamed(launcher, "v", config.v_tiles, loaders),
    )
    if num_splits:
        heads = PackedHeads(launcher, num_splits, apart)
        params, count = launcher.params(rows, num_splits, apart, packed=True, stores_lse=heads.stores_lse)
        q, out = (
            launcher.for_tma(heads.q, config.q_tiles.layout),
            launcher.output_to(heads.out, 1, config.staging),
        )
        _run(launcher, attention_wgmma, config, params, count, q, k, v, out, matrix_of(heads.lse))
        heads.merge()
        return
    stores_lse = "lse" in launcher.tensors
    params, count = launcher.params(rows, 1, stores_lse=stores_lse)
    results = launcher.output("out", staging=config.staging), launcher.matrix("lse" if stores_lse else "out")
    _run(
        launcher,
        attention_wgmma,
        config,
        params,
        count,
        _by_tma(launcher, "q", config.q_tiles),
        k,
        v,
        *results,
    )


def _suits_192_rows(launcher: Launcher) -> bool:
    if launcher.features.varlen:
        return launcher.queries >= _LONG * launcher.sequences
    return -launcher.queries % 192 <= launcher.queries // 16


def _packed_splits(launcher: Launcher, keys: int) -> tuple[int, bool]:
    """The splits of the keys, or 0 if the plain launch is faster; and whether a group's heads stay apart."""
    if launcher.features.varlen or launcher.features.mask or 4 * launcher.queries > launcher.reach:
        return 0, False
    steps, multiprocessors = ceil_div(launcher.reach, keys), launcher.call.multiprocessors
    tiles = launcher.sequences * launcher.heads * ceil_div(launcher.queries, 128)
    packed_tiles = launcher.sequences * launcher.key_heads * ceil_div(launcher.group * launcher.queries, 128)
    splits, time = config_sm90.forward_splits(maximum(packed_tiles, 1), steps, multiprocessors)
    plain_time, apart = config_sm90.forward_time(tiles, steps, multiprocessors), False
    if not packs_in_place(launcher):  # then q has to be copied, which short work does not repay
        own_splits, own_time = config_sm90.forward_splits(maximum(tiles, 1), steps, multiprocessors)
        time += config_sm90.COPY_TIME
        if apart := bool(own_time <= time):
            splits, time = own_splits, own_time
    return splits if 17 * (time + 4) < 16 * plain_time else 0, apart


def group_splits(launcher: Launcher) -> int:
    """Packed sequences differ most in cost, and need the most tiles to even that out."""
    return launcher.group_splits(128, (7 if launcher.features.varlen else 3) * launcher.call.multiprocessors)


def backward(launcher: Launcher, stats: Tensor, dbias: Tensor | None, ordered: bool) -> None:
    """With `ordered`, the gradients must have the same bits in every run."""
    dim, value_dim = rounded(launcher.dim), rounded(launcher.value_dim)
    if launcher.is_plain and max(dim, value_dim) <= 128 and one_pass_wins(launcher):
        _one_pass(
            launcher, config_sm90.one_pass_config(launcher.request.dtype, dim, value_dim), stats, ordered
        )
        return
    for forms in config_sm90.backward_passes(dim, value_dim):
        options = not launcher.changes_scores, bool(launcher.features.mask)
        cols = config_sm90.backward_cols(dim, value_dim, forms, *options)
        config = config_sm90.backward_config(launcher.request.dtype, dim, value_dim, forms, cols)
        by_keys = forms != "q"
        params, count = launcher.params(
            config.rows, 1, by_keys=by_keys, stores_dbias=not by_keys and bool(dbias)
        )
        results = launcher.gradients(by_keys, None if by_keys else dbias, config.staging)
        operands = TmaOperands(*_inputs(launcher, config, by_keys, stats), *results)
        _run(launcher, attention_backward_wgmma, config, params, count, operands)


def one_pass_wins(launcher: Launcher) -> bool:
    """Where all sequences are short, the sums of dq in float32 cost more than two more products do."""
    return launcher.features.varlen or launcher.keys > (640 if launcher.dim <= 64 else 1280)


def _one_pass(launcher: Launcher, config: OnePassConfig, stats: Tensor, ordered: bool) -> None:
    call, (by_queries, blocks) = launcher.call, launcher.params(config.cols, 1)
    data, counters = call.empty((blocks, config.dq.layout.size), float32), call.empty((blocks,), int32)
    call.each(clear_counters, blocks, counters, as_int32(blocks), overlaps=True)
    sums = DqSums(data, counters, by_queries.tiles.value, as_int32(int(ordered)))
    params, count = launcher.params(config.rows, 1, by_keys=True, one_pass=True)
    operands = TmaOperands(*_inputs(launcher, config, True, stats), *launcher.gradients(True, None))
    _run(launcher, attention_one_pass_wgmma, config, params, count, operands, sums)
    dq = launcher.output("dq", launcher.request.scale)
    call.launch(finish_dq, (config, by_queries, sums, dq), blocks, 128, overlaps=True)


def _inputs(launcher: Launcher, config: Any, by_keys: bool, stats: Tensor) -> Any:
    names = ("k", "v", "q", "dout") if by_keys else ("q", "dout", "k", "v")
    tiles = config.own_x, config.own_y, config.streamed_x, config.streamed_y
    return *(_by_tma(launcher, *pair) for pair in zip(names, tiles, strict=True)), matrix_of(stats)
