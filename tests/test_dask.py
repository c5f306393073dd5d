"""`numba_kernels.dask` on worker processes, against the one-process calls."""

import math
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from support import bfloat16, name_of

import numba_kernels as nk
from numba_kernels._sparse.semiring import BUILT_IN
from numba_kernels.testing import (
    assert_attention,
    assert_same_sparse,
    masked_reference,
    random_array,
    random_blocked,
    random_sparse,
)

distributed = pytest.importorskip("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402
import psutil  # noqa: E402

import numba_kernels.dask  # noqa: E402

LIMIT = 0  # a global that a test changes, in this process only


@contextmanager
def local_client(workers):
    options = {"threads_per_worker": 1, "processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=workers, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def two_workers():
    with local_client(2) as client:
        yield client


@pytest.fixture
def client(two_workers):
    with two_workers.as_current(), nk.using("cpu"):
        yield two_workers


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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


# The cluster and the module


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


def never():
    raise AssertionError("a chunk was computed")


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
        ("spmm", [EYE, DENSE], {}, TypeError, "expected a BlockedEll"),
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


# Triangles


@pytest.mark.parametrize("form", [sp.csr_array, sp.csc_matrix, sp.coo_array, sp.lil_array, nk.Csr])
def test_triangles_of_a_directed_graph_with_zeros_and_loops(client, rng, form):
    graph = form(random_sparse(rng, (50, 50), 0.2))
    assert_same(nk.dask.triangle_count(graph, chunks=17), nk.triangle_count(graph))


@pytest.mark.parametrize("half", [sp.tril, sp.triu, lambda x: sp.tril(x) - sp.tril(x).T])
def test_an_edge_counts_in_either_mirror_block(client, half):
    graph = sp.csr_array(half(sp.csr_array(np.ones((12, 12)))))
    assert nk.dask.triangle_count(graph, chunks=5) == math.comb(12, 3)
    assert nk.dask.triangle_count(chunked(graph, (7, 5))) == math.comb(12, 3)


def test_triangles_with_repeats_that_cancel(client):
    graph = sp.coo_array(([1, -1, 1, 1, 1], ([0, 0, 1, 2, 2], [1, 1, 2, 0, 0])), shape=(3, 3))
    whole = da.from_delayed(dask.delayed(graph), graph.shape, meta=graph)
    assert nk.dask.triangle_count(graph, chunks=1) == nk.dask.triangle_count(whole, chunks=2) == 1


def test_triangles_of_networkx_persisted_and_empty_graphs(client):
    club = nx.karate_club_graph()
    assert nk.dask.triangle_count(club) == nk.dask.triangle_count(club, chunks=9) == 45
    assert nk.dask.triangle_count(client.persist(chunked(nx.to_scipy_sparse_array(club), 12))) == 45
    for empty in (sp.csr_array((0, 0)), sp.csr_array((5, 5))):
        assert nk.dask.triangle_count(empty, chunks=2) == nk.dask.triangle_count(chunked(empty, 3)) == 0


def test_a_count_past_32_bits(client):
    graph = sp.csr_array(np.tri(2400, dtype=bool))
    assert nk.dask.triangle_count(graph, chunks=800) == math.comb(2400, 3) > 2**31


# The masked product


def masked_operands(rng, dtype=np.float64, inner=31):
    """Some blocks of 6 have no entries."""
    shapes = (11, inner), (inner, 9), (11, 9)
    a, b, mask = (random_sparse(rng, shape, 0.3, dtype) for shape in shapes)
    a, mask = a.tocoo(), mask.tocoo()
    a, mask = (
        sp.csr_array((x.data[kept], (x.row[kept], x.col[kept])), x.shape)
        for x, kept in ((a, (a.row < 6) | (a.col >= 12)), (mask, (mask.row < 6) | (mask.col < 6)))
    )
    return a, b, mask


def assert_masked(client, a, b, mask, **options):
    expected = nk.masked_spgemm(a, b, mask, **options)
    assert_same(nk.dask.masked_spgemm(a, b, mask, chunks=6, **options), expected)
    lazy = nk.dask.masked_spgemm(chunked(a, (7, 16)), chunked(b, (13, 20)), mask, **options)
    assert_same(computed(client, lazy), expected)
    return expected


@pytest.mark.parametrize("semiring", BUILT_IN)
def test_built_in_semirings(client, rng, semiring):
    a, b, mask = masked_operands(rng)
    a.data[::7] = np.nan
    expected = nk.masked_spgemm(a, b, mask, semiring=semiring)
    assert_same(nk.dask.masked_spgemm(a, b, mask, semiring=semiring, chunks=6), expected)


@pytest.mark.parametrize("empty", ["init", "drop"])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_init_select_and_empty(client, rng, empty, transpose_b):
    a, b, mask = masked_operands(rng)
    b = sp.csr_array(b.T) if transpose_b else b
    options = {"init": 100, "select": "positive", "empty": empty, "transpose_b": transpose_b}
    assert (assert_masked(client, a, b, mask, **options).nnz == mask.nnz) == (empty == "init")


@pytest.mark.parametrize("empty", ["init", "drop"])
def test_a_sum_that_cancels_across_blocks_stays_stored(client, empty):
    a, b = sp.csr_array([[2.0, -2.0]]), sp.csr_array([[1.0], [1.0]])
    mask = sp.csr_array(([0.0], [0], [0, 1]))
    assert nk.dask.masked_spgemm(a, b, mask, empty=empty, chunks=1).data.tolist() == [0]
    lazy = nk.dask.masked_spgemm(chunked(a, 1), b, chunked(mask, 1), empty=empty)
    assert computed(client, lazy).data.tolist() == [0]


def test_integers_wrap_across_blocks(client):
    a = sp.csr_array(np.full((1, 5), 2**30, np.int32))
    b, mask = sp.csr_array(np.ones((5, 1), np.int32)), sp.eye_array(1, dtype=np.int32)
    assert_same(result := nk.dask.masked_spgemm(a, b, mask, chunks=1), nk.masked_spgemm(a, b, mask))
    assert result.data.tolist() == [2**30]


def over_the_limit(value):
    return value > LIMIT


def test_functions_travel_with_what_they_read(client, rng, monkeypatch):
    monkeypatch.setitem(globals(), "LIMIT", -2)
    factor = 3
    semiring = nk.Semiring(lambda x, y: x ^ y, lambda x, y: factor * x + y, 0, reorder=True)
    options = {"semiring": semiring, "select": over_the_limit, "init": 64, "empty": "drop"}
    assert assert_masked(client, *masked_operands(rng, np.int64), **options).nnz


def test_an_ordered_semiring_gives_the_left_fold(client, rng):
    operands, add, multiply = masked_operands(rng), lambda x, y: 3 * x - y, lambda x, y: x - 2 * y
    result = assert_masked(client, *operands, semiring=nk.Semiring(add, multiply, 0), init=1)
    assert_same_sparse(result, masked_reference(*operands, add, multiply, 1))


def test_masked_formats_and_defaults(client, rng):
    a, b, mask = masked_operands(rng)
    expected, twice = nk.masked_spgemm(a, b, mask), b.tocoo()
    halves = sp.coo_matrix((np.tile(twice.data / 2, 2), np.tile(twice.coords, 2)), b.shape)
    assert_same(nk.dask.masked_spgemm(sp.csc_matrix(a), halves, nk.Csr(mask)), expected)
    assert_same(nk.dask.masked_spgemm(nk.Csr(a), b, mask, chunks=8).to_scipy(), expected)
    lazy = nk.dask.masked_spgemm(a, chunked(sp.csc_matrix(b), 4), chunked(mask, ((4, 0, 7), 9)), chunks=10)
    assert lazy.chunks == ((10, 1), (9,))
    assert_same(computed(client, lazy), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 3), (3, 0, 3), (3, 3, 0)])
def test_masked_sizes_of_zero(client, m, k, n):
    assert_masked(client, *(sp.csr_array(np.ones(shape)) for shape in ((m, k), (k, n), (m, n))), init=2)


# Blocked-ELL times dense


def whole_numbers(rng, shape, dtype):
    return np.round(2 * random_array(rng, shape, complex if np.dtype(dtype).kind == "c" else float)).astype(
        dtype
    )


def blocked(rng, shape, size, dtype, index_base=0):
    """With padding anywhere, repeated blocks, and NaN in all that is unused."""
    a, _ = random_blocked(rng, shape, size, 4, dtype, index_base)
    a.values[...] = np.where(a.values == a.values, whole_numbers(rng, a.values.shape, dtype), a.values)
    return a


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {}),
        (np.float32, {"alpha": -0.5, "trans_b": "T", "out_dtype": "float16", "precision": "tf32"}),
        (bfloat16, {"alpha": 3}),
        (np.complex64, {"alpha": 2j, "conj_a": True, "trans_b": "C"}),
        (np.int8, {"alpha": 0.5, "out_dtype": np.float64}),
    ],
    ids=name_of,
)
@pytest.mark.parametrize(("size", "index_base"), [(1, 0), (4, 1)])
def test_spmm(client, rng, dtype, options, size, index_base):
    a, b = blocked(rng, (19, 26), size, dtype, index_base), whole_numbers(rng, (26, 11), dtype)
    b = b.T if "trans_b" in options else b
    expected = nk.spmm(a, b, **options)
    assert_same(nk.dask.spmm(a, b, chunks=10, **options), expected)
    assert_same(computed(client, nk.dask.spmm(a, chunked(b, 9), **options)), expected)


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_spmm_of_a_chunked_matrix_meets_the_same_nan(client, rng, block_size, is_sparse):
    a, b = random_sparse(rng, (19, 26), 0.06, np.float32), whole_numbers(rng, (26, 3), np.float32)
    b[9, 0] = np.nan
    a, convert = (a, nk.BlockedEll.from_scipy) if is_sparse else (a.toarray(), nk.BlockedEll.from_dense)
    expected = nk.spmm(convert(a, block_size or 1), b)
    assert 0 < np.isnan(expected[:, 0]).sum() < 19
    lazy = nk.dask.spmm(chunked(a, (10, 7)), chunked(b, (11, 2)), block_size=block_size)
    assert_same(computed(client, lazy), expected)


@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [
        (np.float16, [6e4, 6e4, 1, -6e4, -6e4], 1),
        (bfloat16, [256, 1, 1, 1, 1], 260),
        (np.int32, [2**30] * 5, 2**30),
    ],
    ids=name_of,
)
def test_spmm_sums_in_the_accumulator(client, dtype, terms, total):
    a, b = nk.BlockedEll.from_dense(np.ones((1, 5), dtype), 1), np.array(terms, dtype)
    assert_same(nk.dask.spmm(a, b, chunks=1), np.array([total], dtype))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 3), (3, 0, 3), (3, 3, 0), (3, 3, 3)])
def test_spmm_defaults_and_sizes_of_zero(client, m, k, n):
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    assert_same(nk.dask.spmm(nk.BlockedEll.from_dense(a, 2), b), a @ b)
    assert_same(computed(client, nk.dask.spmm(chunked(sp.csr_array(a), 2), chunked(b, 2))), a @ b)


def test_a_lazy_result_keeps_the_values_of_the_call(client):
    a, b = np.eye(4, dtype=np.float32), np.ones(4, np.float32)
    lazy = nk.dask.spmm(chunked(a, 2), b)
    b[:] = 0
    assert_same(computed(client, lazy), np.ones(4, np.float32))


# Attention


def qkv(rng, queries=13, keys=22, dtype=np.float64, batch=2, heads=4, key_heads=2, dim=8):
    shapes = (heads, queries, dim), (key_heads, keys, dim), (key_heads, keys, dim - 3)
    return [random_array(rng, (batch, *shape), dtype) for shape in shapes]


def assert_like_one_process(found, q, k, v, **options):
    """Sums in another order round differently, so both results are held to the reference's bound."""
    expected = nk.attention(q, k, v, return_lse=True, **options)
    for results in (expected, found):
        assert_attention(dict(zip(("out", "lse"), results, strict=True)), q, k, v, **options)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    assert not found[0][expected[1] == -np.inf].any()


def by_document(batch, head, i, j, ids, period):
    return (ids[i] == ids[j]) & ((batch + 2 * head + j) % period != 0)


def by_position(batch, head, i, j, step):
    return step * ((3 * batch + 5 * head + 7 * i + j * j) % 11)


_RNG = np.random.default_rng(1)
SLOPES = _RNG.random((2, 4))
FUNCTIONS = {
    "mask": by_document,
    "mask_args": (np.arange(22) // 9, 3),
    "bias": by_position,
    "bias_args": (0.25,),
}
LENGTHS = {"q_lengths": [13, 6], "kv_lengths": [9, 20]}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.7, "softcap": 2.0},
    "top left": {"causal": "top_left", "window": (3, None)},
    "window": {"window": (2, 1)},
    "lengths": {**LENGTHS, "causal": True},
    "no keys": {"kv_lengths": [0, 0]},
    "alibi": {"alibi_slopes": SLOPES[0]},
    "arrays": {"mask": _RNG.random((2, 1, 13, 22)) < 0.15, "bias": _RNG.random((4, 1, 22)), "window": (9, 0)},
    "alibi and array": {"alibi_slopes": SLOPES, "bias": _RNG.random((13, 1)), "mask": np.bool_(True)},
    "functions": FUNCTIONS,
    "all": {**FUNCTIONS, **LENGTHS, "alibi_slopes": SLOPES, "window": (7, 2), "softcap": 3.0},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_attention(client, rng, case):
    options, (q, k, v) = OPTIONS[case], qkv(rng)
    for entry, length in enumerate(options.get("kv_lengths", ())):
        k[entry, :, length:] = v[entry, :, length:] = np.nan
    assert_like_one_process(
        nk.dask.attention(q, k, v, return_lse=True, chunks=5, **options), q, k, v, **options
    )

    arrays = {name: chunked(options[name], 12) for name in ("mask", "bias") if np.ndim(options.get(name))}
    operands = chunked(q, (1, 3, 8, 5)), chunked(k, (2, 2, 12, 8)), chunked(v, (2, 2, 15, 5))
    lazy = nk.dask.attention(*operands, return_lse=True, **{**options, **arrays})
    assert_like_one_process(client.gather(client.compute(list(lazy))), q, k, v, **options)


def test_a_chunk_sees_exactly_its_band():
    from numba_kernels._dask.positions import band_of

    def visible(queries, keys, shift, left, right):
        ahead = np.arange(keys) - np.arange(queries)[:, None] - shift
        return (ahead >= (-np.inf if left is None else -left)) & (
            ahead <= (np.inf if right is None else right)
        )

    sides = (None, 0, 1, 3)
    for queries, keys, shift, left, right in np.ndindex(5, 5, 17, 4, 4):
        problem = queries, keys, shift - 8, sides[left], sides[right]
        found = np.zeros((queries, keys), bool)
        if band := band_of(*problem):
            assert min(side or 0 for side in band.window) >= 0
            found[: band.queries, : band.keys] = visible(*band[:2], band.keys - band.queries, *band.window)
        assert (found == visible(*problem)).all()
        assert bool(band) == found.any()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32], ids=name_of)
def test_attention_types_with_more_queries_than_keys(client, rng, dtype):
    q, k, v = (x[0] for x in qkv(rng, 22, 13, dtype))
    found = nk.dask.attention(q, k, v, causal=True, return_lse=True, chunks=4)
    assert_like_one_process(found, q, k, v, causal=True)


def test_attention_parts_are_not_rounded_to_16_bits(client):
    q, k = np.zeros((1, 1), np.float16), np.zeros((4, 1), np.float16)
    v = np.array([[2048], [1], [-2048], [0]], np.float16)  # the first chunk's mean needs 12 bits
    assert_same(nk.dask.attention(q, k, v, chunks=2), np.array([[0.25]], np.float16))


def test_attention_with_a_planned_mask(client, rng):
    (q, k, v), args = qkv(rng), FUNCTIONS["mask_args"]
    found = nk.dask.attention(q, k, v, mask=nk.plan_mask(by_document, (2, 4, 13, 22), args), chunks=8)
    assert_attention(found, q, k, v, mask=by_document, mask_args=args)


@pytest.mark.parametrize(
    "sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}, {"heads": 0}, {"dim": 3}], ids=str
)
def test_attention_sizes_of_zero(client, rng, sizes):
    q, k, v = qkv(rng, **sizes)
    assert_same(nk.dask.attention(q, k, v), nk.attention(q, k, v))
    assert_same(computed(client, nk.dask.attention(chunked(q, 9), chunked(k, 30), v)), nk.attention(q, k, v))


@pytest.mark.parametrize(("options", "pairs"), [({}, 36), ({"causal": True}, 21), ({"window": (1, 0)}, 11)])
def test_hidden_chunks_get_no_task(client, options, pairs):
    q = np.ones((24, 2))
    with watching(client) as watcher:
        nk.dask.attention(q, q, q, chunks=4, **options)
    assert watcher.count("attention_block") == pairs


def test_chunks_share_their_compiled_functions(client, rng):
    def compiled():
        return sys.modules["numba_kernels._compiler.host_loops"]._around.cache_info().currsize

    (q, k, v), options = (
        qkv(rng),
        {"bias": lambda batch, head, i, j: 0.1 * (i % 3) * j, "alibi_slopes": SLOPES},
    )
    before = client.run(compiled)
    assert_attention(nk.dask.attention(q, k, v, chunks=4, **options), q, k, v, **options)
    assert max(count - before[worker] for worker, count in client.run(compiled).items()) == 1


def test_the_kernels_take_the_chunks_functions(client, rng):
    (q, k, v), options = qkv(rng, dtype=np.float32), OPTIONS["all"]
    with nk.using("sim"):
        assert_attention(nk.dask.attention(q, k, v, chunks=12, **options), q, k, v, **options)


# Memory, and the loss of a worker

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


@pytest.mark.gpu
def test_on_a_gpu(rng):
    # Blocks this small, of one shape and type, need few kernels. The expected results need none.
    graph = random_sparse(rng, (8, 8), 0.6, np.int64)
    a, b = blocked(rng, (32, 32), 16, np.float16), whole_numbers(rng, (32, 16), np.float16)
    q, k, v = (random_array(rng, (1, 2, 128, 64), np.float16) for _ in range(3))
    options = {"causal": True, "alibi_slopes": SLOPES[0, :2]}
    options |= {"mask": by_document, "mask_args": (np.arange(128) // 40, 3)}
    with local_client(1) as client, client.as_current(), nk.using("cuda"):
        count = nk.dask.triangle_count(graph, chunks=4)
        pairs = nk.dask.masked_spgemm(graph, graph, graph, semiring="plus_pair", transpose_b=True, chunks=4)
        product = nk.dask.spmm(a, b, chunks=16)
        out = nk.dask.attention(q, k, v, chunks=64, **options)
    with nk.using("cpu"):
        assert count == nk.triangle_count(graph) > 0
        assert_same(pairs, nk.masked_spgemm(graph, graph, graph, semiring="plus_pair", transpose_b=True))
        assert_same(product, nk.spmm(a, b))
    assert_attention(out, q, k, v, **options)
