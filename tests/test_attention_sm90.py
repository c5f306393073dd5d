"""What only the Hopper kernels have: the tile scheduler, packed heads with split keys, and the one pass."""

import numpy as np
import pytest
from attention_support import check_forward_and_backward, packed, paged, unpacked
from support import bfloat16, kernels_of, multiprocessors

import numba_kernels as nk
from numba_kernels import _runtime
from numba_kernels._attention import launch_sm90
from numba_kernels._runtime import Call
from numba_kernels.testing import assert_attention, random_array

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def hopper(kernel_backend):
    with nk.using(arch="sm_90"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["attention_one_pass_wgmma", pytest.param("attention_backward_wgmma", marks=slow)])
def backward_kernel(request, monkeypatch):
    monkeypatch.setattr(launch_sm90, "one_pass_wins", lambda *args: "one_pass" in request.param)
    with nk.trace() as trace:
        yield
    assert request.param in kernels_of(trace)


def inputs(rng, batch, heads, queries, keys, dims=(16, 16), dtype=np.float16):
    """Stored as a model's projections leave them."""
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [random_array(rng, (batch, *shape), dtype).swapaxes(1, 2) for shape in shapes]


def check_packed(rng, heads, q_lengths, kv_lengths, dims=(16, 16), deterministic=None, **options):
    """Forward and backward, where the tokens of no sequence hold NaN."""
    q, k, v = inputs(rng, len(q_lengths), heads, max(q_lengths), max(kv_lengths), dims)
    dout = random_array(rng, (*q.shape[:3], dims[1]), q.dtype)
    (q_tokens, q_offsets), (k_tokens, kv_offsets) = packed(q, q_lengths), packed(k, kv_lengths)
    args = q_tokens, k_tokens, packed(v, kv_lengths)[0]
    out, lse = nk.attention_varlen(*args, q_offsets, kv_offsets, return_lse=True, **options)
    dq, dk, dv = nk.attention_varlen_backward(
        packed(dout, q_lengths)[0],
        *args,
        out,
        lse,
        q_offsets,
        kv_offsets,
        deterministic=deterministic,
        **options,
    )
    found = {"out": unpacked(out, q_lengths), "lse": unpacked(lse.T, q_lengths, -np.inf)}
    found |= {"dq": unpacked(dq, q_lengths), "dk": unpacked(dk, kv_lengths), "dv": unpacked(dv, kv_lengths)}
    assert_attention(found, q, k, v, dout, q_lengths=q_lengths, kv_lengths=kv_lengths, **options)


@pytest.mark.parametrize(
    "queries, keys, dims, options",
    [
        (130, 140, (16, 16), {"causal": True}),
        pytest.param(70, 260, (72, 24), {"deterministic": False}, marks=slow),
        pytest.param(270, 140, (80, 80), {"causal": True}, marks=slow),
        pytest.param(200, 390, (72, 16), {"window": (20, 3)}, marks=slow),
    ],
)
@pytest.mark.simulates_every(2)
def test_tiles_of_keys_add_up_to_dq(rng, backward_kernel, queries, keys, dims, options):
    check_forward_and_backward(rng, *inputs(rng, 1, (1, 1), queries, keys, dims), **options)


@slow
def test_a_block_takes_tile_after_tile(rng, backward_kernel):
    with multiprocessors(1):
        check_forward_and_backward(rng, *inputs(rng, 1, (6, 3), 20, 130), causal="top_left")


@slow
def test_nan_in_the_padding_stays_there(rng, backward_kernel):
    q, k, v = inputs(rng, 2, (1, 1), 140, 140)
    lengths = {"q_lengths": [131, 3], "kv_lengths": [5, 129]}
    for x, name in ((q, "q_lengths"), (k, "kv_lengths"), (v, "kv_lengths")):
        for entry, length in zip(x, lengths[name], strict=True):
            entry[:, length:] = np.nan
    check_forward_and_backward(rng, q, k, v, **lengths)


@slow
def test_packed_sequences_of_several_tiles(rng, backward_kernel):
    check_packed(rng, (2, 1), [3, 0, 131, 9], [7, 4, 140, 0], causal=True)


@slow
def test_more_sequences_than_are_sorted_together(rng):
    lengths = [0] * 300
    lengths[1], lengths[255], lengths[256], lengths[299] = 2, 5, 3, 4
    check_packed(rng, (1, 1), lengths, lengths)


@slow
def test_offsets_that_go_back_give_nan_or_the_right_value(backward_kernel, monkeypatch):
    monkeypatch.setattr(_runtime, "check_offsets_on_host", lambda *args: None)
    x, offsets = np.ones((400, 1, 8), np.float16), [260, 400, 0, 260]
    out, lse = np.ones_like(x), np.full((1, 400), np.log(140) + np.sqrt(8), np.float32)
    dq, dk, dv = nk.attention_varlen_backward(x, x, x, x, out, lse, offsets, offsets)
    assert np.allclose(dv[260:], 1, atol=0.01)
    assert all((np.isnan(gradient) | (abs(gradient) < 0.01)).all() for gradient in (dq, dk))


@slow
@pytest.mark.parametrize("dims", [(192, 128), (256, 200)])
def test_wide_heads(rng, dims):
    with nk.trace() as trace:
        check_forward_and_backward(rng, *inputs(rng, 1, (1, 1), 20, 100, dims), causal=True)
    assert kernels_of(trace).count("attention_backward_wgmma") == (2 if sum(dims) <= 320 else 3)


@pytest.mark.parametrize("page_size", [16, pytest.param(24, marks=slow), pytest.param(256, marks=slow)])
def test_pages_come_by_tma(rng, page_size):
    (q, k, v), lengths = inputs(rng, 1, (1, 1), 40, 150), [139]
    with nk.trace() as trace:
        out, lse = nk.attention_paged(q, *paged(rng, k, v, page_size, lengths), causal=True, return_lse=True)
    assert "attention_wgmma" in kernels_of(trace)
    assert_attention({"out": out, "lse": lse}, q, k, v, causal=True, kv_lengths=lengths)


@slow
@pytest.mark.parametrize("options", [{"causal": True}, {"sinks": np.float32([1, 9]), "q_lengths": [17]}])
def test_few_queries_on_many_keys_fill_the_gpu(rng, options):
    q, k, v = inputs(rng, 1, (2, 1), 20, 1500)
    with nk.trace() as trace:
        out, lse = nk.attention(q, k, v, return_lse=True, **options)
    assert kernels_of(trace)[-2:] == ["attention_wgmma", "merge_parts"] and trace.launches[-2].grid[0] > 2
    assert_attention({"out": out, "lse": lse}, q, k, v, **options)


@slow
def test_short_work_splits_the_keys_with_no_copy_of_q(rng, kernel_backend):
    q, k, v = inputs(rng, 1, (2, 1), 20, 800)
    options = {"causal": True, "alibi_slopes": np.float32([0.001, 0.01])}
    on_gpu = kernel_backend == "cuda"  # where an upload of ours would lay q out anew
    with nk.trace() as trace:
        out = nk.attention(pytest.importorskip("torch").tensor(q).cuda() if on_gpu else q, k, v, **options)
    assert kernels_of(trace)[-2:] == ["attention_wgmma", "merge_parts"]
    assert not any("copy" in name for name in kernels_of(trace))
    assert_attention({"out": out.cpu().numpy() if on_gpu else out}, q, k, v, **options)


only_gpu = pytest.mark.parametrize(
    "kernel_backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@only_gpu
@pytest.mark.parametrize("dim", [40, 64, 96, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors(rng, backward_kernel, dim, causal):
    q, k, v = inputs(rng, 2, (8, 4), 1100, 1200, (dim, dim), bfloat16)
    check_forward_and_backward(rng, q, k, v, causal=causal, deterministic=dim != 96)


@only_gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_many_packed_sequences(rng, backward_kernel, dim):
    lengths = [int(n) for n in rng.integers(0, 600, 24)]
    check_packed(rng, (4, 2), lengths, lengths, (dim, dim), causal=True)


@only_gpu
def test_the_default_repeats_its_bits(rng, backward_kernel):
    q, k, v = inputs(rng, 1, (8, 2), 4000, 4000, (128, 128))
    out, lse = nk.attention(q, k, v, return_lse=True)
    first, *others = (np.concatenate(nk.attention_backward(q, q, k, v, out, lse), axis=1) for _ in range(4))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("batch", "length", "dim", "forward", "backward"),
    [
        (32, 49, 32, "attention_mma", "attention_backward_mma"),
        (32, 64, 40, "attention_mma", "attention_backward_wgmma"),
        (32, 65, 32, "attention_wgmma", "attention_backward_wgmma"),
        (31, 49, 32, "attention_wgmma", "attention_backward_wgmma"),
    ],
)
def test_many_short_heads_get_smaller_tiles(
    kernel_backend, monkeypatch, rng, batch, length, dim, forward, backward
):
    q, k, v = inputs(rng, batch, (8, 8), length, length, (dim, dim))
    if kernel_backend == "cuda":
        with nk.trace() as trace:
            check_forward_and_backward(rng, q, k, v)
        launched = kernels_of(trace)
    else:  # so many heads would take the simulator minutes
        launched = []
        monkeypatch.setattr(Call, "_launch", lambda call, kernel, *rest: launched.append(kernel.__name__))
        nk.attention_backward(q, q, k, v, *nk.attention(q, k, v, return_lse=True))
    assert {forward, backward} <= set(launched)
