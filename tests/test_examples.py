"""The kernels in examples/, against float64 references."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from support import require_compiler

import numba_kernels as nk
from numba_kernels import testing

PATH = str(Path(__file__).parents[1] / "examples" / "softmax_matmul.py")
softmax_matmul = runpy.run_path(PATH)["softmax_matmul"]
SCORE_TYPES = ["float16", "float32"]


def assert_softmax_matmul(out, x, v):
    """The bound is of first order, and follows the kernel's roundings.

    A weight is exp(score - running maximum) <= 1. Rounding it to float16 costs one roundoff, or half the
    smallest subnormal; later steps only shrink that, and the row's total is at least 1.

    In float32 roundoffs, each of the numerator and the total has at most:
    - 104 from the subtractions, which add up to the distance from the maximum; beyond 104, exp is 0;
    - 5 for each exp (2 ulp) and its product: the weight's own, and one for each step of 16 columns or more;
    - 2 for each of k additions, since tensor cores truncate.
    The reciprocal and its product add two.
    """
    p, v, k = softmax(x.astype(np.float64), axis=1), v.astype(np.float64), x.shape[1]
    roundings = 2 * (104 + 5 * (2 + k // 16) + 2 * k) + 2
    relative = testing.roundoff("float16") + roundings * testing.roundoff("float32")
    underflow = float(np.finfo(np.float16).smallest_subnormal) / 2
    assert out.dtype == np.float32
    testing.assert_within(out, p @ v, (relative * p + underflow * np.isfinite(x)) @ abs(v))


@settings(max_examples=5)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(SCORE_TYPES),
    scale=st.sampled_from([1, 8, 100]),
    layout=testing.layouts(),
    rng=testing.generators(),
)
@example(shape=(1, 1, 1), dtype="float16", scale=1, layout="packed", rng=np.random.default_rng(0))
@example(shape=(65, 40, 72), dtype="float32", scale=1, layout="packed", rng=np.random.default_rng(0))
def test_softmax_matmul(kernel_backend, shape, dtype, scale, layout, rng):
    m, k, n = shape
    x = testing.laid_out(scale * testing.random_array(rng, (m, k), dtype), layout)
    v = testing.laid_out(testing.random_array(rng, (k, n), "float16"), layout)
    assert_softmax_matmul(softmax_matmul(x, v), x, v)


@pytest.mark.parametrize("dtype", SCORE_TYPES)
def test_softmax_matmul_of_large_and_infinite_scores(kernel_backend, dtype):
    rng, largest = np.random.default_rng(0), np.finfo(dtype).max
    x, v = testing.random_array(rng, (9, 70), dtype), testing.random_array(rng, (70, 5), "float16")
    x[0] += 1000
    x[1] -= 1000  # a zero from past the edge would outweigh these
    x[2] = np.linspace(-200, 200, 70)  # the maximum rises in every tile
    x[3] = -largest
    x[4, 0], x[4, 40] = -largest, largest
    x[5, :-1] = -np.inf  # whole tiles before the first finite score
    x[6, 1:] = -np.inf
    x[7, ::2] = -np.inf
    x[8, :-1], x[8, -1] = -np.inf, -largest
    assert_softmax_matmul(softmax_matmul(x, v), x, v)


def test_softmax_matmul_runs_as_a_script(kernel_backend):
    runpy.run_path(PATH, run_name="__main__")


@pytest.mark.parametrize("dtype", SCORE_TYPES)
@pytest.mark.parametrize("arch", ["sm_90", "sm_75"])
def test_softmax_matmul_compiles(arch, dtype):
    require_compiler()
    with nk.using(backend="sim", arch=arch), nk.trace() as trace:
        softmax_matmul(np.ones((3, 5), dtype), np.ones((5, 7), np.float16))
    (launch,) = trace.launches
    assert f".target {arch}" in launch.ptx
    assert "mma.sync" in launch.ptx
    assert ".f64" not in launch.ptx
    assert 0 < launch.registers <= 255
    assert launch.local_bytes == 0 and launch.bank_conflicts == 0
