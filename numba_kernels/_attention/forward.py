"""The forward pass: the choice of kernel, and its launch."""

import math
from typing import Any

import numpy as np

from .._dtypes import float32
from .._runtime import Tensor
from ..device._matrix import matrix_of
from ..device._numbers import divisor_of
from ..device._output import output_of
from ..device._tma import tiled_matrix_of
from . import hopper_plan, plan
from .few_queries_kernel import attention_few_queries
from .job import Job
from .merge import merge
from .mma_kernel import attention_mma
from .problem import Pages
from .scalar_kernel import attention_scalar
from .wgmma_kernel import attention_wgmma


def forward(job: Job) -> None:
    job.fill_unused_tokens(out=0, lse=-math.inf)
    call, dtype, dim, value_dim = (
        job.call,
        job.settings.dtype,
        job.tensors["q"].shape[3],
        job.tensors["v"].shape[3],
    )
    few = job.tensor_cores and job.queries <= 16 and not job.options.varlen
    if few and (few_tiling := plan.few_queries_tiling(dtype, dim, value_dim, call.arch)):
        _few_queries(job, few_tiling)
        return
    job.plan_mask()
    stores_lse = "lse" in job.tensors
    lse = job.matrix("lse" if stores_lse else "out")
    if job.suits_hopper:
        tile = hopper_plan.forward_tile(
            dim, value_dim, job.queries, not job.changes_scores, bool(job.options.mask)
        )
        chosen = hopper_plan.forward_plan(dtype, dim, value_dim, *tile)
        problem, count = job.problem(chosen.queries, 1, stores_lse=stores_lse)
        pairs, blocks = job.pairs(problem, count)
        layouts = (tiles.layout for tiles in (chosen.q_tiles, chosen.k_tiles, chosen.v_tiles))
        inputs = map(tiled_matrix_of, map(job.tensors.__getitem__, "qkv"), layouts)
        args = chosen, problem, pairs, *inputs, job.output("out", staging=chosen.staging), lse
        call.launch(attention_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)
        return
    tiling: Any = plan.scalar_tiling(job.dtype, value_dim, job.settings.tf32, backward=False)
    if job.tensor_cores:
        tiles = (1 if job.options.varlen else job.sequences) * job.heads * (job.queries // 128)
        tiling = plan.mma_tiling(
            dtype, tiles, dim, value_dim, job.is_plain and not job.options.paged, call.arch
        )
    problem, count = job.problem(
        tiling.queries, max(-(-value_dim // tiling.value_dim), 1), stores_lse=stores_lse
    )
    args = tiling, problem, job.matrix("q"), _keys(job, "k"), _keys(job, "v"), job.output("out"), lse
    call.launch(
        attention_mma if job.tensor_cores else attention_scalar,
        args,
        count,
        tiling.threads,
        tiling.shared_bytes,
    )


def _keys(job: Job, name: str) -> Any:
    matrix = job.matrix(name)
    if not job.options.paged:
        return matrix
    table, size, zero = matrix_of(job.tensors["page_table"]), divisor_of(int(matrix.rows)), np.int32(0)
    return Pages(matrix, table, size, zero, zero, matrix.cols, matrix.row_stride, matrix.col_stride)


def _packed(tensor: Tensor, group: int) -> Tensor | None:
    """With each group of heads as the rows of one, if the strides allow it."""
    (batch, heads, rows, cols), (outer, inner, down, across) = tensor.shape, tensor.strides
    down = inner if rows == 1 else down
    if group > 1 and inner != rows * down:
        return None
    return tensor.restrided((batch, heads // group, group * rows, cols), (outer, group * inner, down, across))


def _few_queries(job: Job, tiling: plan.MmaTiling) -> None:
    call, group, q = job.call, job.heads // job.key_heads, job.tensors["q"]
    out, lse = job.tensors["out"], job.tensors.get("lse")
    if not _packed(q, group):
        padded = call.empty((*q.shape[:3], tiling.dim), q.dtype)
        q = call.copy(padded.part(0, q.shape[3], axis=3), q)
    tiles = job.sequences * job.key_heads * -(-group * job.queries // 16)
    reach = job.keys if job.settings.left is None else min(job.keys, job.settings.left + job.queries)
    parts = plan.stretches(tiles, reach, tiling.keys, call.multiprocessors)
    outs, lses = out, lse
    if apart := parts > 1 or not _packed(out, group):
        outs = call.empty((parts * job.sequences, *out.shape[1:]), float32)
        lses = call.empty((*outs.shape[:3], 1), float32)
    problem, count = job.problem(
        16, parts, packed=True, probes=bool(job.options.mask), stores_lse=lses is not None
    )
    results = (
        output_of(_packed(outs, group), np.float32(1), np.float32(0)),
        matrix_of(_packed(lses or outs, group)),
    )
    args = tiling, problem, matrix_of(_packed(q, group)), _keys(job, "k"), _keys(job, "v"), *results
    call.launch(
        attention_few_queries,
        args,
        count,
        tiling.threads,
        tiling.shared_bytes,
        overlaps=job.options.has_lengths,
    )
    if apart and lses:
        merge(call, outs, lses, out, lse)
