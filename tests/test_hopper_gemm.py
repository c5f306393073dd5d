"""Every plan of the Hopper kernel, whichever the cost model would pick."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from support import bfloat16, kernels_of, name_of, needs_hopper

import numba_kernels as nk
from numba_kernels._gemm import costs_sm90
from numba_kernels._gemm.costs_sm90 import Choice, Problem, Side
from numba_kernels._runtime import ARCHITECTURES
from numba_kernels.testing import assert_guards_intact, laid_out

pytestmark = needs_hopper


@pytest.mark.parametrize(
    ("choice", "dtype", "out_dtype", "order"),
    [
        (Choice(128, 256, 2, 1), bfloat16, bfloat16, "CC"),
        (Choice(128, 256, 1, 1), np.float16, np.float32, "FF"),
        (Choice(192, 192, 1, 1), np.float16, np.float16, "FC"),
        (Choice(128, 192, 2, 1), float8_e4m3fn, bfloat16, "CF"),
        (Choice(192, 176, 2, 1, True), np.float16, np.float16, "CC"),
        (Choice(128, 144, 2, 1, True), bfloat16, bfloat16, "FF"),
        (Choice(128, 256, 1, 1, True), bfloat16, np.float16, "CF"),
        (Choice(64, 48, 2, 1, True), np.float16, np.float16, "FC"),
        (Choice(64, 32, 4, 1, True), np.float16, np.float16, "CC"),
        (Choice(64, 16, 4, 1, True), np.float16, np.float16, "FF"),
        (Choice(128, 64, 4, 1), np.float16, np.float32, "CF"),
        (Choice(64, 16, 1, 2, True), np.float16, np.float16, "CF"),
        (Choice(128, 128, 2, 2), np.int8, np.int32, "CF"),
        (Choice(128, 64, 1, 1), np.float32, np.float32, "CF"),
        (Choice(64, 128, 1, 1), np.float16, np.float64, "CF"),
        (Choice(64, 64, 1, 2), bfloat16, np.float32, "FC"),
    ],
    ids=lambda value: name_of(value) or str(value),
)
def test_each_plan_is_exact_on_whole_numbers(kernel_backend, monkeypatch, choice, dtype, out_dtype, order):
    """More tiles than blocks, more steps than stages, and every edge ragged."""
    monkeypatch.setattr(costs_sm90, "choose", lambda *args: choice)
    few = dataclasses.replace(ARCHITECTURES["sm_90"], multiprocessors=choice.cluster)
    monkeypatch.setitem(ARCHITECTURES, "sm_90", few)
    depth, rng = 128 // np.dtype(dtype).itemsize, np.random.default_rng(0)
    abreast = 2 if choice.cluster == 4 else 1
    m, n, k = choice.rows * choice.cluster // abreast - 8, choice.cols * abreast + 16, 4 * depth + 16
    m, n = (n, m) if choice.turned else (m, n)
    if kernel_backend == "cuda":
        m, n, k = 2568, 3088, 14 * depth + 16
    a, b = (
        rng.integers(-1, 2, shape).astype(dtype, order=side)
        for shape, side in zip(((m, k), (k, n)), order, strict=True)
    )
    out = laid_out(np.full((m, n), 99, out_dtype), "packed")
    with nk.using(arch="sm_90"), nk.trace() as trace:
        nk.matmul(a, b, out=out, precision="tf32")
    assert kernels_of(trace) == ["gemm_wgmma"] + ["sum_parts"] * (choice.num_splits > 1)
    assert not trace.launches[0].bank_conflicts or np.dtype(out_dtype).itemsize > 2
    np.testing.assert_array_equal(out.astype(np.float32), a.astype(np.float32) @ b.astype(np.float32))
    assert_guards_intact(out)


def test_tf32_rounds_ties_to_even_on_every_path(backend):
    a = np.array([[1 + 2**-11], [1 + 3 * 2**-11], [-1 - 2**-11], [np.inf], [np.nan]], np.float32) * np.ones(
        4, np.float32
    )
    for arch, order in (("sm_75", "C"), ("sm_80", "C"), ("sm_90", "C"), ("sm_90", "F")):
        with nk.using(arch=arch):
            result = nk.matmul(a, np.ones((4, 4), np.float32, order), precision="tf32")
        np.testing.assert_array_equal(result[:, 0] / 4, [1, 1 + 2**-9, -1, np.inf, np.nan])


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (8192, 8192, 8192),
        (8200, 8008, 8000),
        (1024, 1024, 1024),
        (16, 4096, 4096),
        (256, 256, 65536),
        (7, 100_000, 512),
    ],
)
def test_the_cost_model_fills_about_half_the_gpu_or_more(m, n, k):
    problem = Problem(1, Side(m), Side(n), 2 * k, 2, may_turn=True)
    rows, cols, _, num_splits, turned = costs_sm90.choose(problem, 132)
    m, n = (n, m) if turned else (m, n)
    assert -(-m // rows) * -(-n // cols) * num_splits >= 64  # enough to draw all of the memory's bandwidth
    assert num_splits == 1 or k >= 4096
