"""Packed sequences, paged caches, decoding, and merging."""

import numpy as np
import pytest
from attention_support import check_packed_queries, paged, uniform
from hypothesis import given
from hypothesis import strategies as st
from support import bfloat16, kernels_of, name_of, rngs

import numba_kernels as nk
from numba_kernels import _runtime
from numba_kernels._attention import sequences
from numba_kernels.testing import assert_attention, random_array

both_kinds = pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)


def packed_forward_and_backward(dout, q, k, v, *offsets, **options):
    out, lse = nk.attention_varlen(q, k, v, *offsets, return_lse=True, **options)
    return out, lse, *nk.attention_varlen_backward(dout, q, k, v, out, lse, *offsets, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask": lambda b, h, i, j: (i + j) % 3 > 0}], ids=["causal", "mask"]
)
@both_kinds
@pytest.mark.simulates_every(3)
def test_packed_sequences_match_one_by_one(backend, dtype, options):
    rng = np.random.default_rng(0)
    lengths = (
        ([3, 0, 66], [9, 2, 5]) if backend == "sim" else ([3, 0, 200, 64, 1, 130], [70, 5, 129, 64, 0, 300])
    )
    offsets = [np.cumsum([2, *side]) for side in lengths]
    dout, q, k, v = (
        random_array(rng, (offsets[side][-1] + 3, heads, 8), dtype)
        for side, heads in ((0, 2), (0, 2), (1, 1), (1, 1))
    )
    for array in (dout, q, k, v):
        array[:2] = array[-3:] = np.nan
    out, lse, dq, dk, dv = packed_forward_and_backward(dout, q, k, v, *offsets, **options)
    for array in (out, dq, dk, dv):
        assert not array[:2].any() and not array[-3:].any()
    assert (lse[:, -3:] == -np.inf).all()
    for n in range(len(lengths[0])):
        rows, cols = (slice(*side[n : n + 2]) for side in offsets)
        found = {"out": out[rows], "dq": dq[rows], "dk": dk[cols], "dv": dv[cols]}
        found = {name: array.swapaxes(0, 1) for name, array in found.items()} | {"lse": lse[:, rows]}
        inputs = (x.swapaxes(0, 1)[None] for x in (q[rows], k[cols], v[cols], dout[rows]))
        assert_attention(found, *inputs, **options)


@pytest.mark.slow
@both_kinds
def test_packed_sequences_that_are_empty(backend, dtype):
    q, k = np.ones((2, 6, 8), dtype), np.ones((7, 2, 8), dtype)
    out, _, _, dk, dv = packed_forward_and_backward(q, q, k, k, [0, 0, 1, 2], [0, 4, 7, 7])
    np.testing.assert_allclose(out[:, :, 0], [[1] * 6, [0] * 6], rtol=2e-7)
    assert not dk[:4].any() and not dv[:4].any() and dv[4:].all()


@pytest.mark.slow
@both_kinds
def test_tokens_past_the_last_offset(backend, dtype):
    x = random_array(np.random.default_rng(0), (10, 1, 8), dtype)
    out, _, *gradients = packed_forward_and_backward(x, x, x, x, [0, 3, 8], [0, 3, 8])
    assert all(array[:8].all() and not array[8:].any() for array in (out, *gradients))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "queries"), [(bfloat16, 1), (np.float16, 3), (np.float16, 20), (np.float32, 2)], ids=name_of
)
@given(rng=rngs, page_size=st.sampled_from([1, 7, 16, 200]))
def test_paged_matches_float64(backend, dtype, queries, rng, page_size):
    batch, keys, dim = (1, 40, 8) if backend == "sim" else (3, 2000, 72)
    q, k, v = (
        random_array(rng, (batch, *shape, dim), dtype) for shape in ((2, queries), (1, keys), (1, keys))
    )
    lengths, options = (
        rng.integers(0, keys + 1, batch),
        {"causal": True, "alibi_slopes": np.array([0.01, 0.1])},
    )
    out, lse = nk.attention_paged(q, *paged(rng, k, v, page_size, lengths), return_lse=True, **options)
    assert_attention({"out": out, "lse": lse}, q, k, v, kv_lengths=lengths, **options)


@pytest.mark.slow
@both_kinds
def test_one_paged_call_serves_prefill_and_decode(backend, dtype):
    lengths = [20, 1, 0, 3, 2], [23, 37, 5, 2, 0]
    check_packed_queries(np.random.default_rng(0), dtype, *lengths, page_size=16, causal=True)


_PACKED_OPTIONS = {
    "plain": {},
    "window": {"causal": True, "window": (21, None), "softcap": 5.0, "sinks": np.arange(4.0)},
    "functions": {
        "mask": lambda b, h, i, j: (b + h + i + j) % 3 > 0,
        "bias": lambda b, h, i, j: 0.25 * ((2 * b + h + i + 3 * j) % 5),
    },
    "dropout": {"causal": "top_left", "dropout": 0.2, "seed": 5, "alibi_slopes": np.arange(4) / 64},
}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "page_size"), list(zip(_PACKED_OPTIONS, (1, 16, 7, 256), strict=True)))
@pytest.mark.parametrize("dtype", [bfloat16, np.float32], ids=name_of)
@pytest.mark.simulates_every(3)
def test_packed_queries_on_pages_match_float64(backend, dtype, case, page_size):
    lengths, dim = ([1, 300, 0, 1, 129, 17], [900, 333, 4, 1, 128, 513]), 72
    if backend == "sim":
        lengths, dim = ([1, 66, 0, 2], [140, 70, 4, 1]), 8
    check_packed_queries(np.random.default_rng(0), dtype, *lengths, page_size, dim, **_PACKED_OPTIONS[case])


@both_kinds
def test_packed_queries_of_no_sequence(backend, dtype):
    q, pages = np.ones((3, 1, 8), dtype), np.ones((1, 4, 1, 8), dtype)
    table, lengths = np.zeros((0, 1), int), np.zeros(0, int)
    out, lse = nk.attention_paged(q, pages, pages, table, lengths, q_offsets=[1], return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -np.inf).all()


@both_kinds
@pytest.mark.parametrize("page_size", [1, 16])
def test_the_mean_of_37_keys(backend, dtype, page_size):
    q, k, v = (x[None, None] for x in uniform(1, 37, dtype))
    out = nk.attention_paged(q, *paged(np.random.default_rng(0), k, v, page_size, [37]))
    np.testing.assert_allclose(out, 19, rtol=2e-7)


@pytest.mark.parametrize("queries", [1, 5])
def test_decoding_packs_heads_and_splits_keys_over_blocks(kernel_backend, queries):
    rng = np.random.default_rng(0)
    q = random_array(rng, (1, queries, 4, 16), np.float16).swapaxes(1, 2)
    k, v = (random_array(rng, (1, 1, 1100, 16), np.float16) for _ in range(2))
    options = {"causal": True, "dropout": 0.1, "seed": 3, "mask": lambda b, h, i, j: (j + h + i) % 4 > 0}
    with nk.trace() as trace:
        out, lse = nk.attention(q, k, v, return_lse=True, **options)
    assert kernels_of(trace)[-2:] == ["attention_few_queries", "merge_parts"]
    assert trace.launches[-2].grid[0] == 3 * -(-4 * queries // 16)
    assert_attention({"out": out, "lse": lse}, q, k, v, **options)


@both_kinds
def test_merging_gives_attention_over_all_the_keys(backend, dtype):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (2, length, 8), dtype) for length in (3, 9, 9))
    parts = [nk.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in ((0, 4), (4, 4), (4, 9))]
    outs, lses = map(list, zip(*parts, strict=True))
    outs[1][...] = np.nan  # with an lse of -inf, it must not count
    out, lse = nk.merge_attention(outs, lses)
    assert_attention({"out": out, "lse": lse}, q, k, v)
    as_packed = nk.merge_attention(np.stack(outs).swapaxes(1, 2), np.stack(lses))
    np.testing.assert_array_equal(as_packed[0].swapaxes(0, 1), out)
    nothing = nk.merge_attention(outs[1:2] * 20, lses[1:2] * 20)
    assert not nothing[0].any() and (nothing[1] == -np.inf).all()


X = np.ones((4, 1, 8), np.float16)
PAGES = np.ones((3, 2, 1, 8), np.float16)


def on_pages(q, **options):
    return nk.attention_paged(q, PAGES, PAGES, [[0, 1]], [4], **options)


def test_packed_queries_take_no_array_as_a_mask(backend):
    with pytest.raises(TypeError, match="for packed sequences, expected a function"):
        on_pages(X, q_offsets=[0, 4], mask=np.ones((4, 4), bool))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nk.attention_varlen(X, X, X, [0, 5], [0, 4]), "q_offsets holds 5; expected 0 to 4"),
        (lambda: nk.attention_varlen(X, X, X, [0, 1, 2], [0, 3, 2]), "kv_offsets falls from 3 to 2"),
        (lambda: nk.attention_varlen(X, X, X, [0, 4], [0, 2, 4]), "kv_offsets has shape"),
        (lambda: nk.attention_varlen(X[0], X, X, [0, 4], [0, 4]), "tokens, heads, dim"),
        (
            lambda: nk.attention_paged(X[:1], PAGES, PAGES, [[0, 3]], [3]),
            "page_table holds 3; expected 0 to 2",
        ),
        (
            lambda: nk.attention_paged(X[:1], PAGES, PAGES, [[0, 1]], [5]),
            "kv_lengths holds 5; expected 0 to 4",
        ),
        (lambda: nk.attention_paged(X[:1], PAGES, PAGES, [0, 1], [1]), "page_table has shape"),
        (lambda: on_pages(X, q_offsets=[0, 5]), "q_offsets holds 5; expected 0 to 4"),
        (lambda: on_pages(X, q_offsets=[0, 1, 4]), r"page_table has shape \(1, 2\); expected \(2, n\)"),
        (lambda: on_pages(X, q_offsets=[0, 4], q_lengths=[4]), "q_offsets and q_lengths are both given"),
        (lambda: on_pages(X[None], q_offsets=[0, 1]), r"q to be \(tokens, heads, dim\)"),
        (lambda: nk.merge_attention([X, X], [X[..., 0]]), "as many of each"),
        (lambda: nk.attention_backward(X, X, X, X, X, X), "lse has shape"),
        (lambda: nk.attention_backward(X, X, X, X, X, X[..., 0], return_dbias=True), "bias to be an array"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, call, message):
    with nk.trace() as trace, pytest.raises(ValueError, match=message):
        call()
    assert not trace.launches


@pytest.fixture
def unchecked(monkeypatch):
    """As if the integers were on the GPU, where only the kernels' guards see them."""
    for name in ("check_lengths_on_host", "check_offsets_on_host"):
        monkeypatch.setattr(_runtime, name, lambda *args: None)
    monkeypatch.setattr(sequences, "check_table_on_host", lambda *args: None)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("bad", [-1, 10**9])
def test_guards_turn_the_affected_rows_into_nan(kernel_backend, unchecked, dtype, bad):
    def kinds(array):
        return [
            "nan" if np.isnan(part).all() else "fine" if np.isfinite(part).all() else "mixed"
            for part in array
        ]

    x, pages = np.ones((2, 1, 3, 8), dtype), PAGES.astype(dtype)
    out, lse = nk.attention(x, x, x, kv_lengths=[bad, 2], return_lse=True)
    gradients = nk.attention_backward(x, x, x, x, out, lse, kv_lengths=[bad, 2])
    by_page = nk.attention_paged(x, pages, pages, [[0, bad], [1, 2]], [3, 3])
    assert all(kinds(array) == ["nan", "fine"] for array in (out, lse, *gradients, by_page))
    x = np.ones((4, 1, 8), dtype)
    assert kinds(nk.attention_varlen(x, x, x, [0, 2, 3], [0, 2, bad])) == ["fine", "fine", "nan", "fine"]
    for table, lengths, offsets in (
        ([[0, 1], [bad, 2]], [3, 3], [0, 2, 4]),
        ([[0, 1], [1, 2]], [3, bad], [0, 2, 4]),
        ([[0, 1], [1, 2]], [3, 3], [0, 2, bad]),
    ):
        out = nk.attention_paged(x, pages, pages, table, lengths, q_offsets=offsets)
        assert kinds(out) == ["fine", "fine", "nan", "nan"]
