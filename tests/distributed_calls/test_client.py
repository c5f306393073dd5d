"""The cluster, the extra, the backend's choice and bad input."""

import os
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import scipy.sparse as sp

import numba_kernels as nk

from .cluster import assert_same, chunked, computed, never, watching


def test_workers_are_processes_that_listen_on_loopback_only(client):
    found = client.run(lambda: (os.getpid(), sys.modules.get("numba_kernels", nk).__file__))
    pids, files = map(set, zip(*found.values(), strict=True))
    assert len(pids - {os.getpid()}) == 2
    assert files == {nk.__file__}
    sockets = [s for pid in (*pids, os.getpid()) for s in psutil.Process(pid).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_is_optional_and_names_its_extra():
    code = (
        "import sys, numba_kernels; assert 'dask' not in sys.modules; "
        "sys.modules['distributed'] = None; import numba_kernels.dask"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].startswith("ImportError")
    assert "install the extra dask" in error.splitlines()[-1]


def test_needs_a_client():
    with pytest.raises(RuntimeError, match="no current Dask client"):
        nk.dask.triangle_count(sp.eye_array(3))


def test_using_reaches_the_tasks(client):
    def past_the_end(batch, head, i, j, flags):
        return flags[j]

    # Out of bounds, the kernels read the nearest element, and the CPU backend raises.
    q, options = np.ones((4, 2), np.float32), {"mask": past_the_end, "mask_args": (np.ones(1, bool),)}
    with nk.using("sim", "sm_80"):
        lazy = nk.dask.attention(chunked(q, 2), q, q, **options)
    assert_same(computed(client, lazy), q)
    with pytest.raises(TypeError, match=r"mask function 'past_the_end' fails in .*, line \d+"):
        nk.dask.attention(q, q, q, **options)


def lazy(shape, dtype=float, sparse=False):
    meta = sp.csr_array((0, 0), dtype=dtype) if sparse else np.empty((0,) * len(shape), dtype)
    return da.from_delayed(dask.delayed(never)(), shape, meta=meta)


DENSE, SPARSE, EYE = lazy((4, 4)), lazy((4, 4), sparse=True), sp.eye_array(4, format="csr")
BROKEN = sp.csr_array((np.ones(1), [9], [0, 1, 1, 1, 1]), shape=(4, 4))


@pytest.mark.parametrize(
    ("name", "args", "options", "error", "words"),
    [
        ("triangle_count", [DENSE], {}, TypeError, "graph is a dask array .* SciPy sparse chunks"),
        ("triangle_count", [lazy((4, 5), sparse=True)], {}, ValueError, "square"),
        ("triangle_count", [lazy((np.nan, 4), sparse=True)], {}, ValueError, "unknown size"),
        ("triangle_count", [BROKEN], {}, ValueError, "graph has an index outside"),
        ("triangle_count", [EYE], {"chunks": 0}, ValueError, "chunks is 0"),
        ("triangle_count", [EYE], {"chunks": (2, 2)}, TypeError, "chunks is"),
        ("masked_spgemm", [SPARSE, EYE[:3], EYE], {}, ValueError, "expected b to have 4 rows"),
        ("masked_spgemm", [SPARSE, EYE, EYE[:3]], {}, ValueError, "mask has shape"),
        ("masked_spgemm", [SPARSE, np.eye(4), EYE], {}, TypeError, "b is a ndarray"),
        ("masked_spgemm", [dask.delayed(never)(), EYE, EYE], {}, TypeError, "a is a lazy"),
        ("masked_spgemm", [SPARSE] * 3, {"semiring": "plus"}, ValueError, "semiring is"),
        ("masked_spgemm", [SPARSE] * 3, {"empty": "keep"}, ValueError, "empty is"),
        ("masked_spgemm", [SPARSE] * 3, {"select": lambda: 1}, TypeError, "select is"),
        ("masked_spgemm", [SPARSE] * 3, {"init": 1j}, ValueError, "init is"),
        ("spmm", [np.eye(4), DENSE], {}, TypeError, "expected a BlockedEll"),
        ("spmm", [SPARSE, lazy((5, 4))], {}, ValueError, r"op\(b\) to have 4 rows"),
        ("spmm", [SPARSE, SPARSE], {}, TypeError, "b is a dask array .* NumPy chunks"),
        ("spmm", [SPARSE, DENSE], {"trans_b": "t"}, ValueError, "trans_b is"),
        ("spmm", [SPARSE, DENSE], {"alpha": 1j}, TypeError, "alpha is"),
        ("spmm", [SPARSE, DENSE], {"out_dtype": "int32"}, TypeError, "out_dtype is"),
        ("spmm", [nk.BlockedEll.from_scipy(EYE, 2), DENSE], {"block_size": 4}, ValueError, "block_size is 4"),
        ("attention", [DENSE, DENSE, lazy((5, 4))], {}, ValueError, "k and v to differ"),
        ("attention", [DENSE, DENSE, lazy((4, 4), int)], {}, TypeError, "v is int64"),
        ("attention", [DENSE, None, DENSE], {}, TypeError, "k is None"),
        ("attention", [DENSE] * 3, {"mask": DENSE}, TypeError, "mask is float64"),
        ("attention", [DENSE] * 3, {"bias": lazy((3, 4))}, ValueError, "bias has shape"),
        ("attention", [DENSE] * 3, {"mask": never, "mask_args": [DENSE]}, TypeError, r"args\[0\] is a lazy"),
        ("attention", [DENSE] * 3, {"kv_lengths": lazy((1,), int)}, TypeError, "kv_lengths is a lazy"),
        ("attention", [DENSE] * 3, {"kv_lengths": [5]}, ValueError, "kv_lengths holds 5"),
        ("attention", [DENSE] * 3, {"window": (-1, 0)}, ValueError, "window is"),
        ("attention", [DENSE] * 3, {"dropout": 0.5}, TypeError, "dropout"),
    ],
)
def test_bad_input_is_refused_before_any_task(client, name, args, options, error, words):
    with watching(client) as watcher, pytest.raises(error, match=words):
        getattr(nk.dask, name)(*args, **options)
    assert not watcher.ended


def test_a_chunk_unlike_its_declaration_is_refused(client):
    graph = da.from_delayed(dask.delayed(sp.eye_array)(3), (4, 4), meta=sp.csr_array((0, 0)))
    with pytest.raises(ValueError, match=r"a chunk of graph .* \(3, 3\); expected .* \(4, 4\)"):
        nk.dask.triangle_count(graph)
