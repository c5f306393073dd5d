"""Attention, chunk by chunk."""

import sys

import numpy as np
import pytest
from support import bfloat16, name_of

import numba_kernels as nk
from numba_kernels.testing import (
    assert_attention,
    random_array,
)

from .cluster import assert_same, by_document, chunked, computed, watching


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
    "sinks": {**LENGTHS, "causal": True, "sinks": np.array([2.0, -np.inf, 0.5, 40])},
    "sinks and no keys": {"kv_lengths": [0, 3], "sinks": np.arange(4, dtype=np.float16)},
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
