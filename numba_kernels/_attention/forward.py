"""The forward pass: the choice of kernel."""

import math

from .._compiler import ceil_div
from ..device._arguments import matrix_of
from . import config_sm80, launch_sm80, launch_sm90
from .kernels.decode import attention_few_queries
from .launch import Launcher
from .split_kv import PackedHeads


def forward(launcher: Launcher) -> None:
    launcher.fill_unused_tokens(out=0, lse=-math.inf)
    shape = launcher.request.dtype, launcher.dim, launcher.value_dim, launcher.call.arch
    if _has_few_queries(launcher) and (tiling := config_sm80.few_queries_tiling(*shape)):
        _few_queries(launcher, tiling)
        return
    launcher.plan_mask()
    on_hopper = launcher.suits_hopper and not launcher.has_many_short_heads
    (launch_sm90 if on_hopper else launch_sm80).forward(launcher)


def _has_few_queries(launcher: Launcher) -> bool:
    """Past 64 rows to a key head, `wgmma` is faster than reading the keys once for each 16."""
    if not launcher.tensor_cores or launcher.features.varlen or launcher.queries > 16:
        return False
    return (
        launcher.group * launcher.queries <= 64 or bool(launcher.features.mask) or not launcher.suits_hopper
    )


def _few_queries(launcher: Launcher, tiling: config_sm80.ForwardTiling) -> None:
    call, features = launcher.call, launcher.features
    tiles = launcher.sequences * launcher.key_heads * ceil_div(launcher.group * launcher.queries, 16)
    num_splits = config_sm80.num_splits(tiles, launcher.reach, tiling.keys, call.multiprocessors)
    heads = PackedHeads(launcher, num_splits)
    params, count = launcher.params(
        16, num_splits, packed=True, probes=bool(features.mask), stores_lse=heads.stores_lse
    )
    inputs = matrix_of(heads.q), launcher.keys_matrix("k"), launcher.keys_matrix("v")
    args = tiling, params, *inputs, launcher.output_to(heads.out), matrix_of(heads.lse)
    threads, shared_bytes = tiling.threads, tiling.shared_bytes
    call.launch(attention_few_queries, args, count, threads, shared_bytes, overlaps=features.has_lengths)
    heads.merge()
