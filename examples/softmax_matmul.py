"""`softmax(x, axis=1) @ v` in one tensor-core kernel. The probabilities only ever exist in registers."""

import math
from typing import Any

import numpy as np
from numba import cuda

import numba_kernels as nk
from numba_kernels import device as dv

ROWS, COLS, DEPTH = 64, 64, 32
# The scores stay float32, since large ones would overflow float16.
X_TILE = nk.layout.Padded(ROWS, DEPTH, "float32", padding=8)
V_TILE = nk.layout.Swizzled(DEPTH, COLS, "float16")
LOWEST = np.finfo(np.float32).min


@cuda.jit
def softmax_matmul_kernel(x: Any, v: Any, out: Any) -> None:
    """A block of 4 warps forms 64 x 64 of out, each warp 16 of those rows, and each lane parts of two."""
    row, col, mine = ROWS * cuda.blockIdx.x, COLS * cuda.blockIdx.y, cuda.threadIdx.x // 32 * 16
    x_tile, v_tile = dv.shared_tile(X_TILE), dv.shared_tile(V_TILE)
    scores, acc = (
        dv.register_array((1, DEPTH // 8, 4), "float32"),
        dv.register_array((1, COLS // 8, 4), "float32"),
    )
    weights, v_parts = (
        dv.register_array((DEPTH // 16, 1, 8), "float16"),
        dv.register_array((COLS // 8, 4), "float16"),
    )
    # Not -inf: a row that starts with -inf scores would take exp(-inf + inf).
    top, total = dv.make_array(LOWEST, LOWEST), dv.register_array(2, "float32")
    factors = dv.register_array((1, 2), "float32")

    for k in range(0, x.shape[1], DEPTH):
        dv.fetch_tile(x_tile, x, row, k, np.float32(-np.inf))  # with zeros past the edge, exp(0) would count
        dv.fetch_tile(v_tile, v, k, col)
        dv.commit_fetches()
        dv.wait_fetches(0)
        cuda.syncthreads()
        dv.load_tiles(scores, x_tile, mine, 0)

        for half in dv.static_range(2):  # the lane's upper row, then its lower
            peak = top[half]
            for j in dv.static_range(DEPTH // 8):
                peak = max(peak, scores[0, j, 2 * half], scores[0, j, 2 * half + 1])
            peak = dv.row_max(peak)
            # The sums so far are relative to the old maximum, so they shrink when it rises.
            factors[0, half], top[half] = math.exp(top[half] - peak), peak
            total[half] *= factors[0, half]
        dv.scale_rows(acc, factors)

        for j in dv.static_range(DEPTH // 8):
            for e in dv.static_range(4):
                scores[0, j, e] = math.exp(scores[0, j, e] - top[e // 2])
                total[e // 2] += scores[0, j, e]
        weights.assign(scores)
        for step in dv.static_range(DEPTH // 16):
            dv.load_b(v_parts, v_tile, 16 * step, 0)
            dv.mma_tiles(acc, weights[step], v_parts)
        cuda.syncthreads()  # the next fetch overwrites the tiles

    for half in dv.static_range(2):
        factors[0, half] = np.float32(1) / dv.row_sum(total[half])
    dv.scale_rows(acc, factors)
    dv.store_tiles(out, acc, row + mine, col)


def softmax_matmul(x: np.ndarray, v: np.ndarray) -> np.ndarray:
    """float32 (m, n) from float16 or float32 scores (m, k) and float16 values (k, n).

    A row with no finite score gives NaN, as in SciPy.
    """
    if x.ndim != 2 or v.ndim != 2 or x.shape[1] != v.shape[0]:
        raise ValueError(f"x and v must be (m, k) and (k, n), not {x.shape} and {v.shape}")
    out = np.empty((x.shape[0], v.shape[1]), np.float32)
    grid = math.ceil(out.shape[0] / ROWS), math.ceil(out.shape[1] / COLS)
    run = softmax_matmul_kernel if nk.info()["backend"] == "cuda" else nk.simulate(softmax_matmul_kernel)
    # Numba's launcher copies host arrays to the GPU and back, so they must be contiguous and writable.
    run[grid, 128](x.copy(), v.copy(), out)
    return out


if __name__ == "__main__":
    from scipy.special import softmax

    rng = np.random.default_rng(0)
    x = rng.standard_normal((70, 50)).astype(np.float32)
    v = rng.standard_normal((50, 24)).astype(np.float16)
    out, expected = softmax_matmul(x, v), softmax(x.astype(np.float64), axis=1) @ v
    nk.testing.assert_within(out, expected, nk.testing.roundoff("float16") * float(abs(v).max()))
    print(f"largest error: {abs(out - expected).max():.1e}")
