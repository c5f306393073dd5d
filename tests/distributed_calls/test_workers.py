"""What a task holds, and the loss of a worker."""

import os
import signal
from collections import Counter

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.sparse as sp

import numba_kernels as nk
from numba_kernels.testing import (
    assert_attention,
    random_sparse,
)

from .cluster import (
    Watcher,
    assert_same,
    computed,
    never,
    watching,
)

SIDE, CHUNK = 384, 64


def make_chunk(is_sparse, shape, seed):
    rng = np.random.default_rng(seed)
    return random_sparse(rng, shape, 0.5) if is_sparse else rng.integers(-3, 4, shape).astype(float)


def generated(is_sparse, width=SIDE):
    """A dask array whose chunks are made on the workers, and the whole of it for comparing."""
    shape, grid = (CHUNK, min(width, CHUNK)), (SIDE // CHUNK, -(-width // CHUNK))
    name = f"generated-{is_sparse}-{width}"
    tasks = {(name, *index): (make_chunk, is_sparse, shape, list(index)) for index in np.ndindex(grid)}
    rows = [[make_chunk(is_sparse, shape, [i, j]) for j in range(grid[1])] for i in range(grid[0])]
    whole = sp.block_array(rows, format="csr") if is_sparse else np.block(rows)
    return da.Array(tasks, name, shape, shape=whole.shape, meta=whole[:0, :0]), whole


def problem(name):
    """The operands as dask arrays and in memory, and the name of the tasks that do the work."""
    (sparse, whole), (tall, tall_whole) = generated(True), generated(False, 32)
    return {
        "triangle_count": ([sparse], [whole], "count_block"),
        "masked_spgemm": ([sparse] * 3, [whole] * 3, "masked_block"),
        "spmm": ([sparse, tall], [nk.BlockedEll.from_scipy(whole, 1), tall_whole], "spmm_block"),
        "attention": ([tall] * 3, [tall_whole] * 3, "attention_block"),
    }[name]


def assert_result(name, result, operands):
    if name == "attention":
        assert_attention(result, *operands)
    else:
        assert_same(result, getattr(nk, name)(*operands))


@pytest.mark.parametrize("name", nk.dask.__all__)
def test_a_task_holds_a_few_blocks_and_the_client_none(client, name, monkeypatch):
    operands, wholes, _ = problem(name)
    with watching(client) as watcher:
        monkeypatch.setattr(da.Array, "compute", never)
        result = getattr(nk.dask, name)(*operands)
        if name != "triangle_count":
            assert not watcher.ended
            distributed.wait(result := client.persist(result))
    block = dask.sizeof.sizeof(
        make_chunk(name != "attention", (CHUNK, 32 if name == "attention" else CHUNK), 0)
    )
    *_, sizes, sources = zip(*watcher.ended, strict=True)
    assert max(sources) <= 4
    assert max(sizes) < 10 * block  # a matrix has 36 blocks, and q, k and v together 18
    assert_result(name, result if name == "triangle_count" else computed(client, result), wholes)


class Killer(Watcher):
    """Kills the first worker that has done two tasks of that name and has been given more."""

    def __init__(self, scheduler, work, pids):
        super().__init__(scheduler)
        self.work, self.pids, self.done = work, pids, Counter()
        self.victim, self.in_flight, self.ended_before = None, set(), 0

    def after(self, name, worker):
        self.done[worker] += self.work in name
        if self.victim is None and self.done[worker] >= 2 and self.scheduler.workers[worker].processing:
            os.kill(self.pids[worker], signal.SIGKILL)
            self.victim, self.ended_before = worker, len(self.ended)
            self.in_flight = {task.key for task in self.scheduler.workers[worker].processing}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_chunked"), [*((name, False) for name in nk.dask.__all__), ("masked_spgemm", True)]
)
def test_a_worker_is_killed_midway(client, name, is_chunked):
    client.wait_for_workers(2, timeout=60)
    operands, wholes, work = problem(name)
    with watching(client, Killer, work, client.run(os.getpid)) as killer:
        result = getattr(nk.dask, name)(*(operands if is_chunked else wholes), chunks=96)
        result = computed(client, result) if is_chunked else result
    assert killer.victim is not None
    assert killer.victim not in client.cluster.scheduler.workers
    before, after = killer.ended[: killer.ended_before], killer.ended[killer.ended_before :]
    redone = {key for _, key, worker, *_ in after if worker != killer.victim}
    assert redone & killer.in_flight, "no task was cut off"
    assert redone & {key for _, key, *_ in before}, "no finished task was lost"
    assert_result(name, result, wholes)
