import gc
import math
import os
import tracemalloc

import numpy as np
import pytest
from attention_support import check_forward_and_backward, uniform
from hypothesis import given
from hypothesis import strategies as st
from support import archs, bfloat16, kernels_of, layouts, name_of, rngs

import numba_kernels as nk
from numba_kernels._runtime import driver
from numba_kernels.testing import assert_attention, assert_guards_intact, laid_out, random_array

TYPES = [np.float16, bfloat16, np.float32, np.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=name_of)


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("few", [True, False], ids=["few queries", "many queries"])
@given(
    data=st.data(), rng=rngs, arch=archs, causal=st.sampled_from([False, True, "top_left"]), layout=layouts
)
def test_matches_float64(backend, dtype, few, data, rng, arch, causal, layout):
    small = backend == "sim"
    slow = small and (np.dtype(dtype).itemsize > 2 or (dtype == bfloat16 and arch == "sm_75"))
    queries = data.draw(st.integers(1, 16) if few else st.integers(17, 34 if slow else 70 if small else 300))
    keys = data.draw(st.integers(0, 40 if slow else 140 if small else 700))
    dims = (
        [(8, 8), (33, 5)]
        if slow
        else [(16, 16), (24, 40), (64, 32)]
        if small
        else [(24, 40), (64, 64), (128, 128), (256, 200)]
    )
    dim, value_dim = data.draw(st.sampled_from(dims))
    batch, kv_heads, group = data.draw(
        st.sampled_from([(1, 1, 1), (1, 1, 2)] if small else [(1, 1, 1), (2, 3, 2)])
    )
    scale = data.draw(st.sampled_from([None, 0.3, -0.2]))
    q = laid_out(random_array(rng, (batch, kv_heads * group, queries, dim), dtype), layout)
    k, v = (laid_out(random_array(rng, (batch, kv_heads, keys, d), dtype), layout) for d in (dim, value_dim))
    out = laid_out(np.full((*q.shape[:3], value_dim), np.nan, dtype), layout)
    with nk.using(arch=arch):
        result, lse = nk.attention(q, k, v, causal=causal, scale=scale, return_lse=True, out=out)
    assert result is out
    assert lse.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_attention({"out": out, "lse": lse}, q, k, v, causal=causal, scale=scale)
    assert_guards_intact(out)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", None])
def test_many_heads(fast_backend, dim, arch):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (4, 16, length, dim), np.float16) for length in (200, 330, 330))
    with nk.using(arch=arch):
        out, lse = nk.attention(q, k, v, causal=True, return_lse=True)
        assert_attention({"out": out, "lse": lse}, q, k, v, causal=True)


@pytest.mark.parametrize(
    ("dim", "arch"), [(16, "sm_80"), (32, "sm_80"), (64, "sm_80"), (128, "sm_75"), (256, "sm_80")]
)
def test_few_queries_sum_through_the_output_tile(kernel_backend, dim, arch):
    rng = np.random.default_rng(dim)
    q, k, v = (random_array(rng, shape, np.float16) for shape in ((3, 16), (150, 16), (150, dim)))
    with nk.using(arch=arch), nk.trace() as trace:
        out = nk.attention(q, k, v)
    assert kernels_of(trace) == ["attention_few_queries"]
    assert_attention(out, q, k, v)


@every_type
def test_queries_that_see_no_key(backend, dtype):
    out, lse = nk.attention(*uniform(5, 2, dtype), causal=True, return_lse=True)
    assert out[:, 0].tolist() == [0, 0, 0, 1, 1.5]
    np.testing.assert_allclose(lse, [-np.inf, -np.inf, -np.inf, 0, math.log(2)], atol=2e-7)


@every_type
@pytest.mark.parametrize(("causal", "expected"), [(True, [2.5, 3]), ("top_left", [1, 1.5])])
def test_both_causal_forms(backend, dtype, causal, expected):
    out = nk.attention(*uniform(2, 5, dtype), causal=causal)
    np.testing.assert_allclose(out[:, 0].astype(float), expected, rtol=2e-7)


@every_type
@pytest.mark.parametrize("queries", [2, 20])
def test_a_hidden_key_may_be_nan(backend, dtype, queries):
    q, k, v = uniform(queries, 2, dtype)
    k[1] = np.nan
    out = nk.attention(q, k, v, causal="top_left")
    assert out[0, 0] == 1
    assert np.isnan(out[1:].astype(float)).all()


@every_type
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_stay_finite(backend, dtype, sign):
    q, k, v = uniform(20, 3, dtype)
    out = nk.attention(q + dtype(sign * 30_000), k * dtype(30_000), v)
    np.testing.assert_allclose(out.astype(float), 2, rtol=2e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_more_than_65535_heads(fast_backend, dtype):
    q, k, v = (np.broadcast_to(x, (70_000, *x.shape)) for x in uniform(3, 3, dtype))
    np.testing.assert_allclose(nk.attention(q, k, v), np.full((70_000, 3, 8), 2), rtol=2e-7)


@pytest.mark.large
def test_batch_stride_of_2_to_the_30(backend):
    shape, steps = (5, 1, 2, 8), (2**30, 16, 8, 1)
    if backend == "cuda":
        torch = pytest.importorskip("torch")
        v = torch.empty(4 * 2**30 + 16, dtype=torch.float16, device="cuda").as_strided(shape, steps)
    else:  # pages that are never touched take no memory
        v = np.lib.stride_tricks.as_strided(
            np.empty(4 * 2**30 + 16, np.float16), shape, [2 * s for s in steps]
        )
    for entry in range(5):
        v[entry] = entry + 1
    assert nk.attention(v, v, v)[:, 0, 0, 0].tolist() == [1, 2, 3, 4, 5]


def test_sizes_of_zero(backend):
    q, k, v = uniform(3, 0, np.float16)
    out, lse = nk.attention(q, k, v, return_lse=True)
    assert (out == 0).all() and (lse == -np.inf).all()
    assert nk.attention(*uniform(0, 3, np.float16)).shape == (0, 8)


@pytest.mark.slow
def test_cpu_memory_is_linear_in_the_length():
    q = np.ones((8192, 8), np.float32)
    tracemalloc.start()
    with nk.using("cpu"):
        out, lse = nk.attention(q, q, q, return_lse=True)
        *_, dv = nk.attention_backward(q, q, q, q, out, lse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 1).all() and np.allclose(dv, 1)
    assert peak < 8192 * 8192 * 4 / 8


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("length", [16_384, 163_840])
def test_gpu_scratch_memory_is_linear_in_the_length(monkeypatch, length):
    torch = pytest.importorskip("torch")
    gc.collect()
    monkeypatch.delattr(driver.Device, "take")  # so that all memory is PyTorch's

    def with_scratch_bytes(function, *args, **options):
        torch.cuda.reset_peak_memory_stats()
        results, counts = function(*args, **options), torch.cuda.memory_stats()
        return results, counts["requested_bytes.all.peak"] - counts["requested_bytes.all.current"]

    q = torch.ones(2, length, 64, dtype=torch.bfloat16, device="cuda")
    (out, lse), taken = with_scratch_bytes(nk.attention, q, q, q, return_lse=True)
    assert not taken and (out == 1).all()
    (*_, dv), taken = with_scratch_bytes(nk.attention_backward, q, q, q, q, out, lse)
    statistics, dq_sums, counters = 2 * 8 * (length + 128), 4 * q.numel(), 4 * (2 * length // 128 + 1)
    assert taken == statistics + dq_sums + -(-counters // 256) * 256  # each piece is aligned
    assert (dv - 1).abs().max() <= 2**-7


@every_type
def test_gpt2_activations(fast_backend, dtype):
    if not (path := os.environ.get("NUMBA_KERNELS_TEST_GPT2")):
        pytest.skip("set NUMBA_KERNELS_TEST_GPT2 to a file from tests/save_gpt2_activations.py")
    with np.load(path) as saved:
        for q, k, v in zip(*(saved[name].astype(dtype) for name in "qkv"), strict=True):
            out, lse = nk.attention(q, k, v, causal=True, return_lse=True)
            assert_attention({"out": out, "lse": lse}, q, k, v, causal=True)
            check_forward_and_backward(
                np.random.default_rng(0), q[None, :4], k[None, :4], v[None, :4], causal=True
            )
            assert_attention(nk.attention(q[:, -1:], k, v), q[:, -1:], k, v)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": ones(2, 5, 4)}, ValueError, "same last axis"),
        ({"v": ones(2, 6, 8)}, ValueError, "differ only in the last axis"),
        ({"q": ones(3, 4, 8)}, ValueError, "multiple"),
        ({"q": ones(4, 8)}, ValueError, "leading axes"),
        ({"v": ones(2, 5, 257)}, ValueError, "at most 256"),
        ({"q": np.ones((2, 4, 8), int)}, TypeError, "q is int64"),
        ({"causal": "bottom"}, ValueError, "causal"),
        ({"scale": math.nan}, ValueError, "scale"),
        ({"window": 3}, TypeError, "window"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"alibi_slopes": ones(3)}, ValueError, "alibi_slopes has shape"),
        ({"mask": ones(4, 5)}, TypeError, "mask is float32"),
        ({"mask": np.ones((5, 4), bool)}, ValueError, "mask has shape"),
        ({"mask": lambda i, j: True}, TypeError, "4 argument"),
        ({"bias": np.ones((4, 5), int)}, TypeError, "bias is int64"),
        ({"mask_args": (1,)}, TypeError, "mask to be a function"),
        ({"kv_lengths": [6]}, ValueError, "kv_lengths holds 6; expected 0 to 5"),
        ({"q_lengths": [1, 1]}, ValueError, "q_lengths has shape"),
        ({"q_lengths": [1.0]}, TypeError, "integers"),
        ({"dropout": 0.5}, ValueError, "seed"),
        ({"dropout": 2, "seed": 0}, ValueError, "dropout"),
        ({"precision": "fast"}, ValueError, "precision"),
        ({"out": ones(2, 4, 9)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.attention(**{"q": ones(2, 4, 8), "k": ones(2, 5, 8), "v": ones(2, 5, 8), **arguments})
    assert not trace.launches
