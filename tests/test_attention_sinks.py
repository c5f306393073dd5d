"""Sinks and their gradient, on every path."""

import numpy as np
import pytest
from attention_support import (
    check_forward_and_backward,
    check_packed_queries,
    packed,
    paged,
    uniform,
    unpacked,
)
from support import ARCHS, bfloat16, name_of

import numba_kernels as nk
from numba_kernels.testing import assert_attention, attention_reference, random_array

both_kinds = pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
SINKS = np.array([1.5, -2], np.float32)


def qkv(dtype, queries, keys, batch=1, heads=2, dim=8):
    rng = np.random.default_rng(0)
    shapes = (heads, queries), (1, keys), (1, keys)
    return rng, *(random_array(rng, (batch, *shape, dim), dtype) for shape in shapes)


def test_the_reference_is_attention_to_one_more_key():
    rng, q, k, v = qkv(np.float64, 5, 7)
    dout, dlse = rng.standard_normal(q.shape), rng.standard_normal(q.shape[:3])
    found = attention_reference(q, k, v, dout, dlse, sinks=SINKS)
    k, v = (np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    expected = attention_reference(q, k, v, dout, dlse, bias=SINKS[:, None, None] * (np.arange(8) == 7))
    expected |= {"dk": expected["dk"][:, :, :7], "dv": expected["dv"][:, :, :7]}
    expected["dsinks"] = expected["ds"][..., 7].sum((0, 2))
    for name in ("out", "lse", "dq", "dk", "dv", "dsinks"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dsinks"])
@pytest.mark.parametrize(("dtype", "error"), [(np.float16, 0.02), (np.float32, 0.001)], ids=name_of)
def test_a_huge_sink_excuses_no_error_in_another_head(dtype, error, name):
    rng, q, k, v = qkv(dtype, 40, 9)
    dout, sinks = random_array(rng, q.shape, dtype), np.array([1, 1e30], np.float32)
    right = attention_reference(q, k, v, dout, sinks=sinks)[name].astype(np.float32)
    assert_attention({name: right}, q, k, v, dout, sinks=sinks)
    right[(0,) if name == "dsinks" else (0, 0)] *= 1 + error
    with pytest.raises(AssertionError, match=name):
        assert_attention({name: right}, q, k, v, dout, sinks=sinks)


@both_kinds
def test_a_sink_is_not_scaled_and_has_no_value(backend, dtype):
    q, k, v = uniform(20, 3, dtype)
    out, lse = nk.attention(q, k, v, sinks=np.log([5.0]), scale=7.0, softcap=0.5, return_lse=True)
    np.testing.assert_allclose(out, (1 + 2 + 3) / 8, rtol=5e-7)
    np.testing.assert_allclose(lse, np.log(8), rtol=5e-7)


@pytest.mark.slow
@both_kinds
def test_queries_that_see_nothing_give_their_sink(backend, dtype):
    rng, q, k, v = qkv(dtype, 20, 6)
    out, lse = nk.attention(q, k, v, causal=True, sinks=SINKS, return_lse=True)
    assert not out[:, :, :14].any()
    np.testing.assert_allclose(lse[0, :, :14].T, [SINKS] * 14, rtol=3e-7)
    check_forward_and_backward(rng, q, k, v, causal=True, sinks=SINKS)


@both_kinds
@pytest.mark.parametrize(("queries", "keys"), [(3, 0), (20, 0), (0, 3)])
def test_no_keys_or_no_queries(backend, dtype, queries, keys):
    check_forward_and_backward(*qkv(dtype, queries, keys), sinks=SINKS)


@pytest.mark.slow
@both_kinds
def test_sinks_of_any_size(backend, dtype):
    sinks = np.array([-np.inf, -1e30, 100, 1e4, 1e30], np.float32)
    check_forward_and_backward(*qkv(dtype, 18, 9, heads=5), causal=True, sinks=sinks)


@pytest.mark.slow
@both_kinds
def test_what_lies_past_a_length_never_reaches_dsinks(backend, dtype):
    rng, q, k, v = qkv(dtype, 18, 9, batch=3)
    options = {"sinks": SINKS, "q_lengths": [18, 5, 7], "kv_lengths": [4, 9, 0]}
    dout, dlse = random_array(rng, q.shape, dtype), random_array(rng, q.shape[:3], np.float32)
    for array in (q, dout, dlse):
        array[1, :, 5:] = array[2, :, 7:] = np.nan
    for array in (k, v):
        array[0, :, 4:] = array[2] = np.nan
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    assert (lse[1, :, 5:] == -np.inf).all()
    gradients = nk.attention_backward(dout, q, k, v, out, lse, dlse=dlse, return_dsinks=True, **options)
    found = dict(zip(("out", "lse", "dq", "dk", "dv", "dsinks"), (out, lse, *gradients), strict=True))
    assert_attention(found, q, k, v, dout, dlse, **options)


@pytest.mark.slow
@both_kinds
def test_packed_sequences(backend, dtype):
    rng, q, k, v = qkv(dtype, 18, 9, batch=4)
    queries, keys = [3, 0, 18, 2], [9, 2, 5, 0]
    dout, dlse = random_array(rng, q.shape, dtype), random_array(rng, q.shape[:3], np.float32)
    arrays, offsets = zip(*map(packed, (dout, q, k, v), (queries, queries, keys, keys)), strict=True)
    options = {"causal": True, "sinks": SINKS}
    out, lse = nk.attention_varlen(*arrays[1:], *offsets[1:3], return_lse=True, **options)
    dq, dk, dv, dsinks = nk.attention_varlen_backward(
        *arrays, out, lse, *offsets[1:3], dlse=packed(dlse, queries)[0].T, return_dsinks=True, **options
    )
    found = {"out": unpacked(out, queries), "lse": unpacked(lse.T, queries, -np.inf), "dsinks": dsinks}
    found |= {"dq": unpacked(dq, queries), "dk": unpacked(dk, keys), "dv": unpacked(dv, keys)}
    assert_attention(found, q, k, v, dout, dlse, q_lengths=queries, kv_lengths=keys, **options)


@both_kinds
def test_a_sink_counts_once_when_the_keys_are_split(backend, dtype):
    _, q, k, v = qkv(dtype, 2, 1100 if dtype == np.float16 or backend != "sim" else 200)
    sinks = np.array([7, -np.inf], np.float32)  # the first weighs about as much as all the keys
    out, lse = nk.attention(q, k, v, sinks=sinks, return_lse=True)
    assert_attention({"out": out, "lse": lse}, q, k, v, sinks=sinks)


@both_kinds
@pytest.mark.parametrize("queries", [1, 20])
def test_pages(backend, dtype, queries):
    rng, q, k, v = qkv(dtype, queries, 37, batch=2)
    options = {"causal": True, "sinks": SINKS}
    out, lse = nk.attention_paged(q, *paged(rng, k, v, 16, [37, 0]), return_lse=True, **options)
    assert_attention({"out": out, "lse": lse}, q, k, v, kv_lengths=[37, 0], **options)


@pytest.mark.slow
@both_kinds
def test_packed_queries_on_pages(backend, dtype):
    sinks = np.array([1, -np.inf, 3, 0], np.float32)
    check_packed_queries(np.random.default_rng(0), dtype, [5, 1, 2], [4, 19, 0], 16, causal=True, sinks=sinks)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [None, True, False])
@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch in ("sm_80", "sm_90")])
@pytest.mark.parametrize(
    ("dtype", "sink_type"),
    [(bfloat16, bfloat16), (np.float16, np.float64), (np.float64, np.float16)],
    ids=name_of,
)
@pytest.mark.simulates_every(5)
def test_sinks_combine_with_the_other_options(backend, dtype, sink_type, arch, deterministic):
    queries, keys, dim = (34, 40, 8) if backend == "sim" else (300, 420, 64)
    rng, q, k, v = qkv(dtype, queries, keys, batch=2, dim=dim)
    sinks = np.array([1, 0, 3, 0], sink_type)[::2]
    options = {"window": (30, 2), "softcap": 4.0, "dropout": 0.1, "seed": 1, "sinks": sinks}
    options["bias"] = random_array(rng, (2, 1, keys), dtype)
    with nk.using(arch=arch):
        check_forward_and_backward(rng, q, k, v, deterministic=deterministic, **options)


def test_dsinks_repeats_bit_for_bit(fast_backend):
    _, q, k, v = qkv(np.float16, 700, 200, batch=5, dim=64)
    saved = nk.attention(q, k, v, sinks=SINKS, return_lse=True)
    runs = [nk.attention_backward(q, q, k, v, *saved, sinks=SINKS, return_dsinks=True)[3] for _ in range(4)]
    assert runs[0].all() and len({run.tobytes() for run in runs}) == 1


X = np.ones((2, 3, 8), np.float16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.attention(X, X, X, sinks=np.ones(3)), ValueError, r"has shape \(3,\); expected \(2,\)"),
        (lambda: nk.attention(X, X, X, sinks=np.ones((1, 2))), ValueError, "sinks has shape"),
        (lambda: nk.attention(X, X, X, sinks=np.ones(2, int)), TypeError, "sinks is int64"),
        (lambda: nk.attention_varlen(X, X, X, [0, 2], [0, 2], sinks=SINKS), ValueError, r"expected \(3,\)"),
        (
            lambda: nk.attention_backward(X, X, X, X, X, X[..., 0], return_dsinks=True),
            ValueError,
            "expected sinks to be an array",
        ),
    ],
)
def test_bad_sinks_are_refused_before_any_launch(backend, call, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        call()
    assert not trace.launches
