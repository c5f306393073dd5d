"""How the one-pass kernel's shares of dq are added up in global memory, and become dq."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import OnePassConfig
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels.device import Output, register_array, static_range, struct, wait_for_prerequisites


@struct
class DqSums:
    """For each block of queries of each head, float32 sums in the order of a warpgroup's registers.

    The first tile of keys that a block sees stores its share, so nothing has to be cleared but a counter. The
    others wait for that, and add theirs. If `ordered`, each waits for the one before, and so the bits repeat.
    A tile only ever waits for a lower ticket, which some running block has drawn.
    """

    data: Any
    counters: Any
    blocks: Any  # of a head; with `varlen`, of all its sequences
    ordered: Any

    def index(self, config: OnePassConfig, work: WorkTile, head: Any, query: Any) -> Any:
        if work.params.features.varlen:  # as in `AttentionParams`, each sequence wastes at most one block
            first = head * self.blocks + work.first_query // config.cols + work.batch
        else:
            first = (head * work.params.sequences + work.batch) * self.blocks
        return first + query // config.cols

    def add(self, config: OnePassConfig, shared: Any, work: WorkTile, peer: Any, col: Any, step: Any) -> None:
        """An adder sends a step's share on."""
        index, tile = self.index(config, work, work.query_head(peer), col), work.row // config.rows
        target, counter = self.data + np.int64(index) * config.dq.layout.size, self.counters + index
        share, nbytes = config.dq.over(shared).at(config.dq_ring.stage(step)).data, config.dq.layout.nbytes
        before = mask_of(work).block_range(work.row - config.rows, config.rows, config.cols)
        is_first = tile == 0 or col >= before.stop
        if not is_first:
            ptx.wait_until_equal(counter, tile if self.ordered else 1)
        config.dq_ring.wait(step)
        if is_first:
            ptx.cp_async_bulk_store(target, share, nbytes)
        else:
            ptx.cp_async_bulk_add(target, share, nbytes)
        ptx.tma_store_commit()
        ptx.tma_store_wait(0)
        config.dq_ring.release(step)
        if is_first or self.ordered:
            ptx.tma_store_wait_written(0)
            ptx.store_release(counter, tile + 1 if self.ordered else 1)


@cuda.jit
def finish_dq(config: OnePassConfig, params: AttentionParams, sums: DqSums, dq: Output) -> None:
    """A block of 128 threads scales one block of sums, and stores it in dq's type and layout."""
    wait_for_prerequisites()
    work = params.work_tile(cuda.blockIdx.x, config.cols)
    acc = register_array((config.cols // 64, 1, config.dim // 8, 4), np.float32)
    index, quads = sums.index(config, work, work.head, work.row), acc.reshape(-1, 4)
    if work.broken:
        acc.fill(math.nan)
    elif work.row < work.queries and sums.counters[index] != 0:  # else these queries see no key
        mine = sums.data + np.int64(index) * config.dq.layout.size + 4 * cuda.threadIdx.x
        for i in static_range(len(quads)):
            ptx.load_vector(quads[i], mine + 4 * 128 * i)
    for i in static_range(len(acc)):
        work.of_results(dq).store_tiles(acc[i], work.row + 64 * i + cuda.threadIdx.x // 32 * 16, 0)
