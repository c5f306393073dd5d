"""What only the `mma.sync` kernels have: float32 by three tf32 products, dq summed over blocks, sections."""

import numpy as np
import pytest
from attention_support import change_tilings, check_forward_and_backward, packed, paged, unpacked
from support import bfloat16, kernels_of, multiprocessors, name_of

import numba_kernels as nk
from numba_kernels._attention import config_sm80
from numba_kernels._attention.kernels import backward_sm80
from numba_kernels._runtime import ARCHITECTURES
from numba_kernels.testing import assert_attention, random_array

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def ampere():
    with nk.using(arch="sm_80"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_tiles(monkeypatch):
    """16 x 16, for one warp. A block goes through a whole group of heads."""
    tile = {"queries": 16, "keys": 16, "warps": 1}
    change_tilings(monkeypatch, tile, tile)
    with multiprocessors(1):
        yield


def inputs(rng, batch, heads, queries, keys, dims=(16, 16), dtype=np.float16):
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [random_array(rng, (batch, *shape), dtype).swapaxes(1, 2) for shape in shapes]


def hides_squares(batch, head, i, j):
    """A head, and for the others some squares of the plan, are wholly hidden."""
    return (head != 1) & ((i // 128 + j // 128 + head) % 3 != 0) & (j <= i + 40)


@pytest.mark.parametrize(
    ("dtype", "dims", "arch"),
    [
        (np.float32, (8, 24), "sm_90"),
        pytest.param(np.float32, (40, 24), "sm_80", marks=slow),
        pytest.param(np.float32, (128, 128), "sm_86", marks=slow),
        pytest.param(np.float64, (24, 40), "sm_90", marks=slow),
        pytest.param(np.float64, (40, 24), "sm_80", marks=slow),
        (bfloat16, (40, 24), "sm_80"),
        pytest.param(bfloat16, (80, 96), "sm_80", marks=slow),
        pytest.param(np.float16, (192, 128), "sm_80", marks=slow),
        pytest.param(np.float16, (72, 72), "sm_75", marks=slow),
    ],
    ids=name_of,
)
def test_types_and_head_sizes(kernel_backend, rng, dtype, dims, arch):
    queries, keys = (50, 60) if kernel_backend == "sim" else (150, 210)
    with nk.using(arch=arch), nk.trace() as trace:
        check_forward_and_backward(rng, *inputs(rng, 1, (1, 1), queries, keys, dims, dtype), causal=True)
    assert {"attention_mma", "attention_backward_mma", "attention_dq"} <= set(kernels_of(trace))


@slow
@pytest.mark.parametrize("length", [13, 29])
@pytest.mark.parametrize(
    ("dtype", "dim"), [(np.float16, 128), (np.float16, 200), (np.float32, 40)], ids=name_of
)
def test_short_sequences(kernel_backend, rng, length, dtype, dim):
    with nk.trace() as trace:
        check_forward_and_backward(rng, *inputs(rng, 1, (1, 1), length, length - 2, (dim, dim), dtype))
    assert "attention_backward_mma" in kernels_of(trace)


@slow
@pytest.mark.parametrize("dim", [16, 80])
def test_two_row_tiles_to_a_warp(kernel_backend, rng, dim):
    q, k, v = inputs(rng, 1, (1, 1), 135, 140, (dim, dim))
    with multiprocessors(1), nk.trace() as trace:
        assert_attention(nk.attention(q, k, v, causal=True), q, k, v, causal=True)
    assert trace.launches[-1].grid[0] == 2


@pytest.mark.parametrize("arch", ARCHITECTURES.values(), ids=lambda arch: arch.name)
def test_head_sizes_are_not_padded_to_a_power_of_two(arch):
    for dims in (48, 48), (80, 80), (96, 96), (192, 128):
        forward = config_sm80.mma_tiling(np.dtype(np.float16), False, *dims, 128, arch)
        backward = config_sm80.backward_tiling(np.dtype(np.float16), False, *dims, 64, True, True, arch)
        assert (forward.dim, forward.value_dim) == (backward.dim, backward.value_dim) == dims


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
def test_every_head_size_has_tensor_cores(arch, dtype):
    for dim in range(8, 257, 8):
        shape = np.dtype(dtype), False, dim, dim, 64
        assert config_sm80.mma_tiling(*shape, ARCHITECTURES[arch])
        assert config_sm80.backward_tiling(*shape, False, True, ARCHITECTURES[arch])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_float32_keeps_its_digits_and_its_range(kernel_backend, rng, arch):
    """With one key, the output is v. Splitting it may cost its last bit, but no more."""
    v = (rng.uniform(1, 2, (1, 32)) * np.geomspace(1e-30, 1e38, 32)).astype(np.float32)
    v[0, :4] = np.finfo(np.float32).max, np.inf, -np.inf, np.nan
    with nk.using(arch=arch), np.errstate(invalid="ignore"):
        out = nk.attention(np.ones((1, 8), np.float32), np.ones((1, 8), np.float32), v)
    np.testing.assert_allclose(out, v, rtol=2**-22)


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        pytest.param({"deterministic": False}, marks=slow),
        pytest.param({"window": (9, 3)}, marks=slow),
        pytest.param({"q_lengths": [35, 3], "kv_lengths": [17, 40], "causal": True}, marks=slow),
    ],
    ids=lambda options: "-".join(options),
)
def test_blocks_of_keys_add_to_dq(kernel_backend, small_tiles, monkeypatch, rng, stages, options):
    change_tilings(monkeypatch, {}, {"stages": stages})
    check_forward_and_backward(rng, *inputs(rng, 2, (2, 1), 35, 40), **options)


def test_the_last_section_has_fewer_heads(kernel_backend, small_tiles, monkeypatch, rng):
    monkeypatch.setattr(config_sm80, "section_heads", lambda *args: 2)
    check_forward_and_backward(rng, *inputs(rng, 1, (5, 5), 18, 18))


@pytest.mark.parametrize("mask", [None, lambda batch, head, i, j: (i // 16 + j // 16 + head) % 2 == 0])
def test_packed_sequences(kernel_backend, small_tiles, rng, mask):
    """They start within a group of 8 of the sums, and a mask is probed."""
    lengths = {"q_lengths": [19, 0, 21], "kv_lengths": [35, 3, 17]}
    q, k, v = inputs(rng, 3, (2, 1), 21, 35)
    dout, (of_q, of_k) = random_array(rng, q.shape, q.dtype), lengths.values()
    (q_tokens, q_offsets), (k_tokens, kv_offsets) = packed(q, of_q), packed(k, of_k)
    args, offsets = (q_tokens, k_tokens, packed(v, of_k)[0]), (q_offsets, kv_offsets)
    out, lse = nk.attention_varlen(*args, *offsets, return_lse=True, mask=mask)
    dq, dk, dv = nk.attention_varlen_backward(packed(dout, of_q)[0], *args, out, lse, *offsets, mask=mask)
    found = {"dq": unpacked(dq, of_q), "dk": unpacked(dk, of_k), "dv": unpacked(dv, of_k)}
    assert_attention(found, q, k, v, dout, mask=mask, **lengths)


@slow
def test_a_planned_mask_hides_other_squares_from_each_head(kernel_backend, rng):
    with multiprocessors(1):
        check_forward_and_backward(rng, *inputs(rng, 2, (3, 1), 140, 135), planned=True, mask=hides_squares)


def test_the_backward_pass_skips_what_a_plan_hides(small_tiles, monkeypatch, rng):
    def in_the_corner(batch, head, i, j):
        return (i >= 128) & (j >= 128)

    steps, form = set(), backward_sm80._form_score_gradients
    monkeypatch.setattr(
        backward_sm80, "_form_score_gradients", lambda *args: (steps.add(args[4:6]), form(*args))
    )
    with nk.using("sim"):
        check_forward_and_backward(rng, *inputs(rng, 1, (1, 1), 150, 140), mask=in_the_corner)
    assert steps == {(128, 128), (128, 144)}


@pytest.mark.parametrize(
    ("dtype", "queries", "options"),
    [
        (np.float32, 2, {"causal": True, "sinks": np.array([0.5, 3, -1, 2], np.float32)}),
        pytest.param(np.float64, 3, {"window": (70, 0)}, marks=slow),
        pytest.param(np.float16, 17, {"mask": lambda b, h, i, j: (j // 32 + h) % 3 != i % 2}, marks=slow),
    ],
    ids=name_of,
)
def test_few_queries_split_the_keys(kernel_backend, monkeypatch, rng, dtype, queries, options):
    change_tilings(monkeypatch, {"queries": 32, "keys": 16, "warps": 2}, {})
    q, k, v = inputs(rng, 2, (4, 2), queries, 130 if queries > 16 else 75, (8, 8), dtype)
    lengths = np.array([k.shape[2], 20])
    with nk.trace() as trace:
        out, lse = nk.attention_paged(q, *paged(rng, k, v, 25, lengths), return_lse=True, **options)
    assert kernels_of(trace)[-2:] == ["attention_mma", "merge_parts"]
    assert_attention({"out": out, "lse": lse}, q, k, v, kv_lengths=lengths, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (300, 100)}, {"mask": hides_squares}],
    ids=lambda options: "-".join(options),
)
def test_gradients_have_the_same_bits_in_every_run(rng, dtype, options):
    """There are more blocks than the GPU holds at once, so some wait for others that started long before."""
    q, k, v = inputs(rng, 4, (12, 4), 1100, 1100, (64, 64), dtype)
    dout = random_array(rng, q.shape, dtype)
    with nk.using("cuda"):
        saved = nk.attention(q, k, v, return_lse=True, **options)
        first, *others = (nk.attention_backward(dout, q, k, v, *saved, **options) for _ in range(4))
    for again in others:
        for mine, theirs in zip(first, again, strict=True):
            np.testing.assert_array_equal(mine, theirs)
    found = {"dq": first[0][-1:, :3], "dk": first[1][-1:, :1], "dv": first[2][-1:, :1]}
    assert_attention(found, q[-1:, :3], k[-1:, :1], v[-1:, :1], dout[-1:, :3], **options)
