"""The forward pass: the choice of kernel, and its launch."""

import math

import numpy as np

from .._compiler import ceil_div
from .._dtypes import float32
from .._runtime import Tensor, minimum
from ..device._arguments import matrix_of, output_of, tma_tensor_of
from . import config_sm80, config_sm90, launch_sm80
from .kernels.decode import attention_few_queries
from .kernels.forward_sm90 import attention_wgmma
from .launch import Launcher
from .merge import merge


def forward(launcher: Launcher) -> None:
    launcher.fill_unused_tokens(out=0, lse=-math.inf)
    call, dtype, dim, value_dim = launcher.call, launcher.request.dtype, launcher.dim, launcher.value_dim
    few = launcher.tensor_cores and not launcher.features.varlen and launcher.queries <= 16
    if few and (few_tiling := config_sm80.few_queries_tiling(dtype, dim, value_dim, call.arch)):
        _few_queries(launcher, few_tiling)
        return
    launcher.plan_mask()
    stores_lse = "lse" in launcher.tensors
    lse = launcher.matrix("lse" if stores_lse else "out")
    if launcher.suits_hopper:
        tile = config_sm90.forward_tile(
            dim, value_dim, launcher.queries, not launcher.changes_scores, bool(launcher.features.mask)
        )
        chosen = config_sm90.forward_config(dtype, dim, value_dim, *tile)
        params, count = launcher.params(chosen.queries, 1, stores_lse=stores_lse)
        scheduler, blocks = launcher.scheduler(params, count)
        layouts = (tiles.layout for tiles in (chosen.q_tiles, chosen.k_tiles, chosen.v_tiles))
        inputs = map(tma_tensor_of, map(launcher.tensors.__getitem__, "qkv"), layouts)
        args = chosen, params, scheduler, *inputs, launcher.output("out", staging=chosen.staging), lse
        call.launch(attention_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)
        return
    launch_sm80.forward(launcher)


def _packed(tensor: Tensor, group: int) -> Tensor | None:
    """With each group of heads as the rows of one, if the strides allow it."""
    (batch, heads, rows, cols), (outer, inner, down, across) = tensor.shape, tensor.strides
    down = inner if rows == 1 else down
    if group > 1 and inner != rows * down:
        return None
    return tensor.restrided((batch, heads // group, group * rows, cols), (outer, group * inner, down, across))


def _few_queries(launcher: Launcher, tiling: config_sm80.ForwardTiling) -> None:
    call, group, q = launcher.call, launcher.heads // launcher.key_heads, launcher.tensors["q"]
    out, lse = launcher.tensors["out"], launcher.tensors.get("lse")
    if not _packed(q, group):
        padded = call.empty((*q.shape[:3], tiling.dim), q.dtype)
        q = call.copy(padded.part(0, q.shape[3], axis=3), q)
    tiles = launcher.sequences * launcher.key_heads * ceil_div(group * launcher.queries, 16)
    reach = (
        launcher.keys
        if launcher.request.left is None
        else minimum(launcher.keys, launcher.request.left + launcher.queries)
    )
    num_splits = config_sm80.num_splits(tiles, reach, tiling.keys, call.multiprocessors)
    outs, lses = out, lse
    if apart := num_splits > 1 or not _packed(out, group):
        outs = call.empty((num_splits * launcher.sequences, *out.shape[1:]), float32)
        lses = call.empty((*outs.shape[:3], 1), float32)
    params, count = launcher.params(
        16, num_splits, packed=True, probes=bool(launcher.features.mask), stores_lse=lses is not None
    )
    results = (
        output_of(_packed(outs, group), np.float32(1), np.float32(0)),
        matrix_of(_packed(lses or outs, group)),
    )
    args = (
        tiling,
        params,
        matrix_of(_packed(q, group)),
        launcher.keys_matrix("k"),
        launcher.keys_matrix("v"),
        *results,
    )
    call.launch(
        attention_few_queries,
        args,
        count,
        tiling.threads,
        tiling.shared_bytes,
        overlaps=launcher.features.has_lengths,
    )
    if apart and lses:
        merge(call, outs, lses, out, lse)
