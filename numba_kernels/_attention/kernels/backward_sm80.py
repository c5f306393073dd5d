"""The backward pass by `mma.sync`, in five products, in the manner of FlashAttention-2."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm80 import BackwardTiling
from numba_kernels._attention.kernels.dq_sm80 import FINISHED, QuerySums, Turns, draw_ticket, query_sums
from numba_kernels._attention.kernels.gradients import Backward, SharedStatistics
from numba_kernels._attention.kernels.mask import Mask, mask_of
from numba_kernels._attention.kernels.products import add_product, fetch_rows, multiply, write_tiles
from numba_kernels._attention.kernels.query_steps import QuerySteps
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels._attention.kernels.sections import Sections
from numba_kernels._attention.kernels.warps import WarpGrid
from numba_kernels.device import (
    Matrix,
    Output,
    RegisterArray,
    SharedTile,
    ceil_div,
    commit_fetches,
    convert,
    device_function,
    register_array,
    static_range,
    struct,
    wait_fetches,
)


@struct
class BackwardOperands:
    q: Matrix
    dout: Matrix
    k: Matrix
    v: Matrix
    stats: Matrix
    dq_sums: Matrix  # zeros; see `QuerySums`
    counters: Any  # zeros: the next ticket, and then each block's progress
    dk: Output  # its alpha is the scale
    dv: Output
    dbias: Any


@cuda.jit
def attention_backward_mma(
    tiling: BackwardTiling, params: AttentionParams, operands: BackwardOperands, sections: Sections
) -> None:
    """dk and dv for `tiling.keys` keys to a block, and these keys' share of dq.

    The block keeps its K and V in shared memory, and streams Q and dO past them, `tiling.queries` rows a
    step, in the order of `QuerySteps`. A step has two halves, each after a block-wide barrier:

        "Q and dO have arrived"     S.T = K @ Q.T and dP.T = V @ dO.T; from them, P.T and dS.T
        "P.T and dS.T are written"  dQ += dS @ K;  dV += P.T @ dO;  dK += dS.T @ Q

    P.T and dS.T pass through shared memory, so each product can be cut among the warps in the way that suits
    it. dK and dV stay in registers. dQ is added to global memory: with `tiling.ordered`, in turns.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    number = cuda.blockIdx.x
    if tiling.ordered:
        number = draw_ticket(operands.counters, ptx.shared_pointer(shared, np.int32, tiling.ticket_offset))
    place = sections.place(number)
    # A user's mask is often causal too. Its steps go forwards, so the last keys start ahead of all others.
    last_keys_first = tiling.ordered and params.features.mask is not None
    work = params.work_tile(cuda.gridDim.x - 1 - place if last_keys_first else place, tiling.keys)
    earlier = ceil_div(work.keys - work.row, tiling.keys) - 1 if last_keys_first else work.row // tiling.keys
    turns = Turns(
        operands.counters + (1 + place), min(earlier, place % sections.tiles), register_array(1, np.int32)
    )
    dk = register_array(tiling.dk_warps.shape, tiling.sum_dtype)
    dv = register_array(tiling.dv_warps.shape, tiling.sum_dtype)
    k_tile, v_tile = tiling.k_tiles.over(shared).at(0), tiling.v_tiles.over(shared).at(0)
    p_tile, ds_tile = tiling.score_tiles.over(shared).at(0), tiling.score_tiles.over(shared).at(1)
    fetch_rows(k_tile, work.of_keys(operands.k).window(work.row, 0), tiling.threads)
    fetch_rows(v_tile, work.of_keys(operands.v).window(work.row, 0), tiling.threads)
    commit_fetches()

    steps = QuerySteps(work, tiling.keys, tiling.queries)
    (peer, query), stage, statistic = steps.first(), 0, convert(0, tiling.sum_dtype)
    if peer < work.group_size():
        statistic = _fetch(tiling, shared, 0, work, operands, peer, query)
    while peer < work.group_size():
        if cuda.threadIdx.x < 2 * tiling.queries:
            tiling.statistics_tiles.over(shared).at(0).data[cuda.threadIdx.x] = statistic
        wait_fetches(0)
        cuda.syncthreads()
        if tiling.ordered:
            turns.publish(steps.position(peer, query))
        next_peer, next_query = steps.after(peer, query)
        if tiling.stages == 2 and next_peer < work.group_size():
            statistic = _fetch(tiling, shared, 1 - stage, work, operands, next_peer, next_query)
        _form_score_gradients(tiling, shared, stage, mask_of(work, peer), work.row, query, operands.dbias)

        if tiling.ordered:
            turns.wait(steps.position(peer, query))
        cuda.syncthreads()
        dq = query_sums(operands.dq_sums, tiling.dim, work, peer)
        if tiling.stages == 2:  # first, so that its additions have landed when the step is published
            _add_dq(dq, query, tiling, ds_tile, k_tile)
        _add_by_keys(dv, tiling, tiling.dv_warps, p_tile, tiling.dout_tiles.over(shared).at(stage))
        _add_by_keys(dk, tiling, tiling.dk_warps, ds_tile, tiling.q_tiles.over(shared).at(stage))
        if tiling.stages == 1:  # last, since it needs neither Q nor dO, and so hides the wait for the next
            cuda.syncthreads()
            if next_peer < work.group_size():
                statistic = _fetch(tiling, shared, 0, work, operands, next_peer, next_query)
            _add_dq(dq, query, tiling, ds_tile, k_tile)
        peer, query, stage = next_peer, next_query, (stage + 1) % tiling.stages

    wait_fetches(0)  # K and V, if there was no step
    if tiling.ordered:
        cuda.syncthreads()
        turns.publish(FINISHED)
    _store(work, operands.dk, dk, tiling.dk_warps)
    _store(work, operands.dv, dv, tiling.dv_warps)


@device_function
def _fetch(
    tiling: BackwardTiling, shared: Any, stage: Any, work: WorkTile, operands: Any, peer: Any, query: Any
) -> Any:
    """Start to fill a stage with the Q and dO from `query` on. Gives this thread's lse or delta."""
    q, dout = work.of_queries(operands.q, peer), work.of_queries(operands.dout, peer)
    fetch_rows(tiling.q_tiles.over(shared).at(stage), q.window(query, 0), tiling.threads)
    fetch_rows(tiling.dout_tiles.over(shared).at(stage), dout.window(query, 0), tiling.threads)
    commit_fetches()
    which, mine = cuda.threadIdx.x // tiling.queries, query + cuda.threadIdx.x % tiling.queries
    stats, statistic = work.of_queries(operands.stats, peer), convert(0, tiling.sum_dtype)
    if which < 2 and mine < stats.rows:
        statistic = stats.pointer(mine, which)[0]
    return statistic


@device_function
def _form_score_gradients(
    tiling: BackwardTiling, shared: Any, stage: Any, mask: Mask, key: Any, query: Any, dbias: Any
) -> None:
    """Write P.T and dS.T, whose corner among the head's scores is at (key, query)."""
    warps = tiling.score_warps
    if not warps.is_active():
        return
    row, col = warps.corner()
    k, q = tiling.k_tiles.over(shared).at(0), tiling.q_tiles.over(shared).at(stage)
    v, dout = tiling.v_tiles.over(shared).at(0), tiling.dout_tiles.over(shared).at(stage)
    scores, dp = register_array(warps.shape, tiling.sum_dtype), register_array(warps.shape, tiling.sum_dtype)
    add_product(scores, k, row, q, col, tiling.tf32)
    add_product(dp, v, row, dout, col, tiling.tf32)
    rows = tiling.statistics_tiles.over(shared).at(0)
    statistics = SharedStatistics(SharedTile(rows.layout, rows.pointer(0, col)))
    for i in static_range(len(scores)):
        p, ds = scores[i].reshape(1, -1, 4), dp[i].reshape(1, -1, 4)
        slopes, kept = register_array(p.shape, p.dtype), register_array(p.shape, p.dtype)
        backward = Backward(mask, statistics, slopes, key + row + 16 * i, query + col)
        backward.weights(p)
        backward.score_gradients(ds, p, dbias, 0)
        backward.kept(kept, p)
        write_tiles(tiling.score_tiles.over(shared).at(0), kept, row + 16 * i, col)
        write_tiles(tiling.score_tiles.over(shared).at(1), ds, row + 16 * i, col)


@device_function
def _add_dq(sums: QuerySums, query: Any, tiling: BackwardTiling, ds: SharedTile, k: SharedTile) -> None:
    if tiling.dq_warps.is_active():
        (row, col), dq = tiling.dq_warps.corner(), register_array(tiling.dq_warps.shape, tiling.sum_dtype)
        multiply(dq, ds.transposed(), row, k, col, tiling.tf32)
        sums.add(dq, query + row, col)


@device_function
def _add_by_keys(acc: RegisterArray, tiling: BackwardTiling, warps: WarpGrid, a: Any, b: Any) -> None:
    """acc += this warp's part of a @ b."""
    if warps.is_active():
        row, col = warps.corner()
        multiply(acc, a, row, b, col, tiling.tf32)


@device_function
def _store(work: WorkTile, out: Output, acc: RegisterArray, warps: WarpGrid) -> None:
    if work.broken:
        acc.fill(math.nan)
    if warps.is_active():
        row, col = warps.corner()
        work.of_results(out).store_tiles(acc, work.row + row, col)
