"""Every option, forward and backward."""

import dataclasses
import os
from functools import partial

import numpy as np
import pytest
from attention_support import check_forward_and_backward, uniform
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ARCHS, bfloat16, kernels_of, name_of, needs_hopper, rngs

import numba_kernels as nk
from numba_kernels._runtime import ARCHITECTURES
from numba_kernels.testing import assert_attention, random_array

TYPES = [np.float16, bfloat16, np.float32, np.float64]
HOPPER = pytest.param("sm_90", marks=needs_hopper)
OLDER = next(arch for arch in ("sm_80", "sm_86", "sm_75") if arch in ARCHS)


def same_document(batch, head, i, j, ids, reach):
    return (ids[batch, i] == ids[batch, j]) | (abs(i - j - head) < reach)


def wave(batch, head, i, j, height):
    return height * ((i + 2 * j + head) % 5 - batch)


@st.composite
def options_for(draw, rng, shape):
    batch, heads, queries, keys = shape
    ids = np.sort(rng.integers(0, 3, (batch, max(queries, keys))))
    choices = [
        [{"causal": True}, {"causal": "top_left"}],
        [{"scale": 0.3}, {"scale": -0.2}],
        [{"window": (9, None)}, {"window": (None, 2)}, {"window": (40, 5)}],
        [{"softcap": 2.0}],
        [{"alibi_slopes": rng.uniform(0, 0.2, size).astype(np.float32)} for size in (heads, (batch, heads))],
        [
            {"mask": same_document, "mask_args": (ids, 3)},
            {"mask": rng.random((batch, 1, queries, keys)) < 0.7},
        ],
        [
            {"bias": wave, "bias_args": (0.25,)},
            *({"bias": random_array(rng, size, np.float32)} for size in (shape, (heads, 1, keys))),
        ],
        [{"dropout": 0.25, "seed": 2**40}],
    ]
    return {
        name: value for options in choices for name, value in draw(st.sampled_from([{}, *options])).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "arch", "padded"),
    [
        pytest.param(np.float16, "sm_90", False, marks=needs_hopper),
        pytest.param(bfloat16, "sm_90", False, marks=needs_hopper),
        (bfloat16, OLDER, True),
        (np.float16, "sm_75", False),
        (np.float32, OLDER, True),
        (np.float64, "sm_75", False),
    ],
    ids=name_of,
)
@settings(
    max_examples=max(int(os.environ.get("NUMBA_KERNELS_TEST_EXAMPLES", 12)) // 2, 3)
)  # each is three kernels
@given(data=st.data(), rng=rngs, planned=st.booleans(), deterministic=st.booleans())
@pytest.mark.simulates_every(2)
def test_options_combine(backend, dtype, arch, padded, data, rng, planned, deterministic):
    small = backend == "sim"
    limit = 400 if not small else 40 if np.dtype(dtype).itemsize == 2 else 20
    queries, keys = (int(n) for n in rng.integers(1, limit, 2))
    batch, kv_heads, group = (1, 1, 2) if small else (2, 2, 3)
    dim, value_dim = (8, 16) if small else data.draw(st.sampled_from([(40, 24), (128, 128), (64, 136)]))
    q = random_array(rng, (batch, kv_heads * group, queries, dim), dtype)
    k, v = (random_array(rng, (batch, kv_heads, keys, d), dtype) for d in (dim, value_dim))
    options = data.draw(options_for(rng, (*q.shape[:3], keys)))
    if padded:
        options |= {
            "q_lengths": rng.integers(0, queries + 1, batch),
            "kv_lengths": rng.integers(0, keys + 1, batch),
        }
        for entry in range(batch):
            q[entry, :, options["q_lengths"][entry] :] = np.nan
            k[entry, :, options["kv_lengths"][entry] :] = v[entry, :, options["kv_lengths"][entry] :] = np.nan
    with nk.using(arch=arch):
        check_forward_and_backward(rng, q, k, v, planned, deterministic, **options)


@pytest.mark.parametrize("arch", ["sm_75", OLDER, HOPPER])
@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False), (256, True)])
@pytest.mark.gpu
def test_many_tiles(arch, dim, causal):
    """More tasks than multiprocessors, so that persistent blocks go round."""
    rng = np.random.default_rng(dim)
    q, k, v = (
        random_array(rng, (4 if arch == "sm_90" else 1, heads, 570, dim), np.float16) for heads in (8, 4, 4)
    )
    with nk.using("cuda", arch):
        check_forward_and_backward(rng, q, k, v, causal=causal)


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize(("dim", "queries", "keys"), [(64, 370, 260), (200, 140, 70)])
def test_hopper_blocks_go_round_on_the_simulator(monkeypatch, dim, queries, keys):
    monkeypatch.setitem(
        ARCHITECTURES, "sm_90", dataclasses.replace(ARCHITECTURES["sm_90"], multiprocessors=1)
    )
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (1, 1, length, dim), bfloat16) for length in (queries, keys, keys))
    with nk.using("sim", "sm_90"), nk.trace() as trace:
        check_forward_and_backward(rng, q, k, v, causal=True)
    passes = ["attention_backward_wgmma"] * (2 if dim == 64 else 3)  # wide heads form dk and dv apart
    assert [name for name in kernels_of(trace) if "wgmma" in name] == ["attention_wgmma", *passes]


@pytest.mark.parametrize("arch", ["sm_75", OLDER])
def test_tf32_rounds_its_factors(backend, arch):
    """tf32 has float16's precision, so these inputs round to the float16 ones, whose bounds then hold."""
    rng = np.random.default_rng(0)
    halves = [rng.uniform(0.1, 1, (1, 1, 12, 12)).astype(np.float16) for _ in range(4)]
    dout, q, k, v = (x.astype(np.float32) * np.float32(1 + 2**-13) for x in halves)
    with nk.using(arch=arch):
        out, lse = nk.attention(q, k, v, precision="tf32", return_lse=True)
        gradients = nk.attention_backward(dout, q, k, v, out, lse, precision="tf32")
    assert_attention(
        dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *gradients), strict=True)),
        *halves[1:],
        halves[0],
    )


def test_gradients_match_finite_differences(backend):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape) for shape in ((2, 5, 4), (1, 6, 4), (1, 6, 3), (5, 6))]
    dout, dlse = rng.standard_normal((2, 5, 3)), rng.standard_normal((2, 5))
    options = {
        "causal": True,
        "softcap": 1.5,
        "alibi_slopes": np.array([0.1, 0.3]),
        "dropout": 0.3,
        "seed": 1,
    }

    def loss(q, k, v, bias):
        out, lse = nk.attention(q, k, v, bias=bias, return_lse=True, **options)
        return (out * dout).sum() + (lse * dlse).sum()

    saved = nk.attention(*inputs[:3], bias=inputs[3], return_lse=True, **options)
    gradients = nk.attention_backward(
        dout, *inputs[:3], *saved, dlse=dlse, bias=inputs[3], return_dbias=True, **options
    )
    for n, gradient in enumerate(gradients):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ahead, behind = (loss(*inputs[:n], inputs[n] + sign * step, *inputs[n + 1 :]) for sign in (1, -1))
        assert (ahead - behind) / 2 == pytest.approx((gradient * step).sum(), rel=1e-6)


@pytest.mark.parametrize("dtype", TYPES, ids=name_of)
class TestKnownValues:
    def test_lengths_with_a_causal_mask(self, backend, dtype):
        out = nk.attention(*uniform(4, 4, dtype), q_lengths=[2], kv_lengths=[2], causal=True)
        assert out[:, 0].tolist() == [1, 1.5, 0, 0]

    def test_a_row_that_a_mask_hides(self, backend, dtype):
        inputs, mask = uniform(2, 2, dtype), np.array([[True, True], [False, False]])
        out, lse = nk.attention(*inputs, mask=mask, return_lse=True)
        gradients = nk.attention_backward(np.ones_like(out), *inputs, out, lse, mask=mask)
        assert out[:, 0].tolist() == [1.5, 0]
        assert np.isfinite(np.array(gradients, float)).all() and not gradients[0][1].any()

    def test_a_masked_key_may_be_nan(self, backend, dtype):
        q, k, v = uniform(2, 2, dtype)
        k[1] = np.nan
        assert nk.attention(q, k, v, mask=np.array([True, False]))[:, 0].tolist() == [1, 1]

    def test_what_lies_past_the_length_may_be_nan(self, backend, dtype):
        q, k, v = uniform(1, 128, dtype)
        k[3:] = v[3:] = np.nan
        assert float(nk.attention(q, k, v, kv_lengths=[3])[0, 0]) == pytest.approx(2, rel=2e-7)

    def test_the_gradient_of_lse(self, backend, dtype):
        q, k, v = uniform(1, 2, dtype, dim=16)
        k[:, 0] = 1, 3
        out, lse = nk.attention(q, k, v, return_lse=True)
        dq, _, _ = nk.attention_backward(np.zeros_like(out), q, k, v, out, lse, dlse=np.ones_like(lse))
        assert float(dq[0, 0]) == pytest.approx(0.5, rel=4e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
def test_dout_may_have_any_strides(backend, dtype):
    rng = np.random.default_rng(0)
    q, k, v, dout = (random_array(rng, (8, 8), dtype) for _ in range(4))
    saved = nk.attention(q, k, v, return_lse=True)
    for view in (dout.T, np.broadcast_to(dout[0, 0], dout.shape)):
        found, expected = (nk.attention_backward(x, q, k, v, *saved) for x in (view, view.copy()))
        np.testing.assert_allclose(found, expected, rtol=0, atol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [3e4, -3e4])
def test_huge_scores_give_finite_gradients(backend, size):
    q, k, v = uniform(20, 3, bfloat16)
    q, k = q + bfloat16(size), k * bfloat16(3e4)
    out, lse = nk.attention(q, k, v, return_lse=True)
    assert all(np.isfinite(x.astype(float)).all() for x in nk.attention_backward(out, q, k, v, out, lse))


def test_the_same_bits_in_every_run(fast_backend):
    rng = np.random.default_rng(0)
    dout, q, k, v = (random_array(rng, (heads, 1024, 16), np.float16) for heads in (8, 8, 2, 2))
    bias = np.zeros(1024, np.float32)
    saved = nk.attention(q, k, v, bias=bias, return_lse=True)
    runs = [
        nk.attention_backward(dout, q, k, v, *saved, bias=bias, return_dbias=True, deterministic=True)
        for _ in range(10)
    ]
    assert len({b"".join(x.tobytes() for x in run) for run in runs}) == 1


def test_dropout_drops_its_share_independently(fast_backend):
    q, eye = np.zeros((4, 256, 8), np.float32), np.broadcast_to(np.eye(256, dtype=np.float32), (4, 256, 256))
    kept, other = (nk.attention(q, q, eye, dropout=0.25, seed=seed) for seed in (0, 1))
    np.testing.assert_allclose(np.unique(kept), [0, 1 / 256 / 0.75], rtol=1e-6)
    kept, other = kept > 0, other > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.004)
    for neighbour in (other, kept.mT, *(np.roll(kept, 1, axis) for axis in range(3))):
        assert (kept & neighbour).mean() == pytest.approx(0.75**2, abs=0.005)
    assert not nk.attention(q, q, eye, dropout=1, seed=0).any()


@pytest.mark.parametrize(
    ("arch", "queries", "packed"),
    [("sm_90", 20, False), ("sm_80", 20, False), ("sm_80", 20, True), ("sm_80", 1, False)],
)
def test_hidden_tiles_are_skipped(arch, queries, packed):
    q, k, v = uniform(queries, 512, np.float16)
    call = partial(nk.attention, q, k, v)
    if packed:
        call = partial(nk.attention_varlen, q[:, None], k[:, None], v[:, None], [0, queries], [0, 512])
    counts = []
    for mask, mean in ((lambda b, h, i, j: j // 128 == 2, 320.5), (None, 256.5)):
        with nk.using("sim", arch), nk.trace() as trace:
            assert float(call(mask=mask).flat[0]) == pytest.approx(mean, abs=0.25)
        counts.append(
            sum(
                launch.instructions["mma.sync"] + launch.instructions["wgmma.mma_async"]
                for launch in trace.launches
            )
        )
    assert 0 < 4 * counts[0] == counts[1]


def test_new_arguments_need_no_new_kernel(fast_backend, tmp_path, monkeypatch):
    q, k, v = uniform(20, 200, np.float16)

    def mean(limits, extra):
        return float(
            nk.attention(
                q, k, v, mask=lambda b, h, i, j, n, more: j < n[i] + more, mask_args=(limits, extra)
            )[0, 0]
        )

    assert mean(np.full(20, 3), 0) == 2
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", str(tmp_path))
    assert mean(np.full(30, 4), 3) == 4
    assert not list(tmp_path.iterdir())


def test_a_mask_that_cannot_compile_is_named(backend):
    def broken(batch, head, i, j):
        return i.no_such_thing

    with pytest.raises(
        TypeError, match=rf"mask function 'broken'.*line {broken.__code__.co_firstlineno + 1}\b"
    ):
        nk.attention(*uniform(2, 2, np.float16), mask=broken)


def test_a_plan_for_another_shape_is_refused(backend):
    with pytest.raises(ValueError, match="planned for shape"):
        nk.attention(*uniform(2, 3, np.float16), mask=nk.plan_mask(lambda b, h, i, j: i < j, (3, 3)))
    with pytest.raises(ValueError, match="planned for shape"):
        nk.attention(*[np.ones((2, 3, 8))] * 3, mask=nk.plan_mask(lambda b, h, i, j: i < j + h, (3, 3)))


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_gradients_of_nothing_are_zero(backend, queries, keys):
    inputs = uniform(queries, keys, np.float16)
    out, lse = nk.attention(*inputs, return_lse=True)
    gradients = nk.attention_backward(np.ones_like(out), *inputs, out, lse)
    assert [x.shape for x in gradients] == [x.shape for x in inputs] and not any(x.any() for x in gradients)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dim"), [(np.float16, 72), (np.float64, 33)], ids=name_of)
def test_dbias_is_counted_once_when_dq_is_formed_in_slices(backend, dtype, dim):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (1, 1, 3, d), dtype) for d in (dim, dim, 8))
    with nk.using(arch="sm_75"):
        check_forward_and_backward(rng, q, k, v, bias=np.zeros((3, 3), np.float32))


@pytest.mark.parametrize(("dtype", "length"), [(np.float16, 24), (np.float32, 8)])
def test_a_seed_in_an_array_drops_what_the_number_does(backend, dtype, length):
    zeros, eye, seed = np.zeros((length, 8), dtype), np.eye(length, dtype=dtype), 2**40 + 5
    out, lse = nk.attention(zeros, zeros, eye, dropout=0.5, seed=np.array([seed]), return_lse=True)
    np.testing.assert_array_equal(out, nk.attention(zeros, zeros, eye, dropout=0.5, seed=seed))
    dv = nk.attention_backward(eye, zeros, zeros, eye, out, lse, dropout=0.5, seed=np.array(seed))[2]
    np.testing.assert_array_equal(dv != 0, out.T != 0)
    with pytest.raises(ValueError, match=r"seed is int32 of shape \(1,\)"):
        nk.attention(zeros, zeros, eye, dropout=0.5, seed=np.ones(1, np.int32))


def test_neighbouring_seeds_share_no_pattern():
    zeros, eye = np.zeros((2, 1, 64, 8), np.float32), np.tile(np.eye(64, dtype=np.float32), (2, 1, 1, 1))
    with nk.using("cpu"):
        kept = [
            nk.attention(zeros, zeros, eye, dropout=0.5, seed=seed) > 0 for seed in (0, 1, 2**32, 2**64 * 7)
        ]
    assert abs(np.corrcoef(np.reshape(kept, (8, -1))) - np.eye(8)).max() < 0.07
