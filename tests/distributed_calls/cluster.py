"""Starting and watching a cluster, and operands that several of these tests use."""

from contextlib import contextmanager

import dask
import dask.array as da
import distributed
import numpy as np
import scipy.sparse as sp

from numba_kernels.testing import (
    assert_same_sparse,
    random_array,
    random_blocked,
)


@contextmanager
def local_client(workers):
    options = {"threads_per_worker": 1, "processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with (
        # Or a worker that is killed twice in 15 s may be taken for lost, and not be started again.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(n_workers=workers, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Watcher(distributed.SchedulerPlugin):
    """Notes each task that ends: its name, its worker, and the bytes that it took and gave."""

    name = "watcher"

    def __init__(self, scheduler):
        self.scheduler, self.ended = scheduler, []

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if (start, finish) == ("processing", "memory"):
            task = self.scheduler.tasks[key]
            size = task.nbytes + sum(source.nbytes for source in task.dependencies)
            self.ended.append((task.prefix.name, key, worker, size, len(task.dependencies)))
            self.after(task.prefix.name, worker)

    def after(self, name, worker):
        pass

    def count(self, name):
        return sum(name in found for found, *_ in self.ended)


@contextmanager
def watching(client, kind=Watcher, *args):
    scheduler = client.cluster.scheduler  # which runs in this process
    scheduler.add_plugin(watcher := kind(scheduler, *args))
    try:
        yield watcher
    finally:
        scheduler.remove_plugin(watcher.name)


def chunked(array, chunks):
    return da.from_array(array, chunks, asarray=False, name=False)


def computed(client, lazy):
    assert isinstance(lazy, da.Array)
    result = client.compute(lazy).result()
    assert (result.shape, result.dtype) == (lazy.shape, lazy.dtype)
    return sp.csr_array(result) if sp.issparse(result) else result


def assert_same(result, expected):
    assert type(result) is type(expected)
    if sp.issparse(expected):
        assert_same_sparse(result, expected)
    else:
        assert (np.shape(result), np.asarray(result).dtype) == (
            np.shape(expected),
            np.asarray(expected).dtype,
        )
        np.testing.assert_array_equal(*(np.asarray(x).astype(complex) for x in (result, expected)))


def never():
    raise AssertionError("a chunk was computed")


def whole_numbers(rng, shape, dtype):
    return np.round(2 * random_array(rng, shape, complex if np.dtype(dtype).kind == "c" else float)).astype(
        dtype
    )


def blocked(rng, shape, size, dtype, index_base=0):
    """With padding anywhere, repeated blocks, and NaN in all that is unused."""
    a, _ = random_blocked(rng, shape, size, 4, dtype, index_base)
    a.values[...] = np.where(a.values == a.values, whole_numbers(rng, a.values.shape, dtype), a.values)
    return a


def by_document(batch, head, i, j, ids, period):
    return (ids[i] == ids[j]) & ((batch + 2 * head + j) % period != 0)
