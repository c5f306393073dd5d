"""The kernels that are bound by memory: which products they take, and how they are cut up."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._compiler import ceil_div, static
from .._runtime import Tensor, if_less, maximum, minimum

MOST_VECTORS = 8
LONG = 256  # the least that a matrix must have along its contiguous axis to keep a vector kernel's lanes busy
MANY = 256  # the members, or 1/16 of the rows or of k, from which `gemm_small` wins
THREADS = 256  # of `gemm_small`
_PIECE_BYTES, MOST_BYTES = 36 * 1024, 64 * 1024  # of shared memory: as a rule, and for one whole member


@static
@dataclass(frozen=True)
class VectorTiling:
    sum_type: np.dtype
    tf32: bool
    rows: int  # vectors to a block
    cols: int
    threads: int
    run: int  # elements to a load: 1, or 16 bytes of them
    in_flight: int  # steps along k whose loads go out together

    @property
    def blocks_per_sm(self) -> int:
        """With one vector, few enough registers for many loads to be in flight on a multiprocessor."""
        return (768 if self.rows == 1 else 512) // self.threads

    @property
    def shared_bytes(self) -> int:
        return self.threads // 32 * self.rows * self.cols * self.sum_type.itemsize


def vector_tiling(
    x: Tensor, b: Tensor, along: bool, sum_type: np.dtype, tf32: bool
) -> tuple[VectorTiling, int]:
    """The tiling, and the k that a block takes in one round. A thread keeps up to 128 bytes in flight."""
    run, lines = 16 // b.dtype.itemsize, b.transposed() if along else b
    aligned = lines.has_aligned_rows(16) and lines.shape[-1] % run == 0
    if not aligned or (along and not (x.dtype == b.dtype and x.has_aligned_rows(16))):
        run = 1
    rows = 1 if x.shape[-2] == 1 else 4
    loads = 8 if run > 1 else (112 if along else 128) // max(sum_type.itemsize, 4)
    loads //= 1 if rows == 1 else 2
    if along:
        cols = 1 if b.shape[-1] == 1 else 4
        in_flight = max(loads // (rows + cols if rows == cols else cols), 1)
        return VectorTiling(sum_type, tf32, rows, cols, 128, run, in_flight), 128 * run * in_flight
    each = 1 if run > 1 else min(16 // sum_type.itemsize, 4)
    in_flight = min(loads // each, 8)
    return VectorTiling(sum_type, tf32, rows, 32 * run * each, 256, run, in_flight), 8 * in_flight


def vector_splits(tiles: int, k: int, depth: int, multiprocessors: int) -> int:
    """A second launch costs about four rounds, so k is split only where the GPU would be far from full."""
    wanted = maximum(minimum(4 * multiprocessors // tiles, k // depth), 1)
    return if_less(4 * depth, k, if_less(tiles, 3 * multiprocessors // 2, wanted, 1), 1)


@static
@dataclass(frozen=True)
class Worker:
    """So many `threads` of `gemm_small` form `rows` x `cols` results."""

    threads: int
    rows: int
    cols: int

    def threads_for(self, rows: int, cols: int) -> int:
        return self.threads * ceil_div(rows, self.rows) * ceil_div(cols, self.cols)


THREAD, WARP = Worker(1, 4, 4), Worker(32, 16, 32)


@static
@dataclass(frozen=True)
class SmallTiling:
    sum_type: np.dtype
    staged_type: np.dtype  # of the results in shared memory, from where they are rounded as they leave
    tf32: bool
    has_slices: bool
    threads: int
    worker: Worker

    @property
    def by_mma(self) -> bool:
        return self.worker == WARP


class Cut(NamedTuple):
    """What a block of `gemm_small` takes at a time."""

    members: int
    rows: int
    depth: int
    slices: int
    num_splits: int
    threads: int = THREADS
    worker: Worker = THREAD


def is_packed(lines: Tensor) -> bool:
    """Whether each matrix is contiguous by rows."""
    (rows, cols), (down, across) = lines.shape[-2:], lines.steps[-2:]
    return not if_less(1, cols, abs(across - 1), 0) + if_less(1, rows, abs(down - cols), 0)


def _pays_for_warps(m: int, n: int, k: int) -> bool:
    """A step of 16 on the tensor cores costs a thread as much as three of 1, but warps pad more."""
    needed = WARP.threads_for(m, n)
    return needed <= THREADS and needed * (ceil_div(k, 16) * 3 + 7) < THREAD.threads_for(m, n) * (k + 8)


def small_cut(
    a: Tensor, b: Tensor, out_bytes: int, sum_bytes: int, has_mma: bool, multiprocessors: int
) -> Cut | None:
    """For operands of three axes. None if the product is not of that kernel's kind."""
    (members, m, k), n, threads = a.shape, b.shape[2], THREADS
    a_bytes, b_bytes, across = a.dtype.itemsize, b.dtype.itemsize, ceil_div(n, 4)
    tiles, per_k = THREAD.threads_for(m, n), m * a_bytes + n * b_bytes
    if threads * 16 * max(out_bytes, sum_bytes) > MOST_BYTES // 2 or not (
        is_packed(b) or is_packed(b.transposed())
    ):
        return None
    if members >= MANY and tiles <= threads and k * per_k <= MOST_BYTES * 3 // 4:
        if not (is_packed(a) or is_packed(a.transposed())):
            return None
        worker = WARP if has_mma and _pays_for_warps(m, n, k) else THREAD
        tiles = worker.threads_for(m, n)
        # A block's loads, sums and stores follow each other, so many small blocks overlap them best.
        threads = THREADS // 2 if tiles <= THREADS // 2 else THREADS
        fitting = _PIECE_BYTES * threads // THREADS // (k * per_k)
        together = minimum(threads // tiles, fitting, members // (2 * multiprocessors))
        return Cut(maximum(together, 1), m, k, 1, 1, threads, worker)
    if (
        members * m >= 16 * MANY
        and n <= 128
        and k * (32 * a_bytes + n * b_bytes) <= _PIECE_BYTES
        and is_packed(a)
    ):
        rows = minimum(threads // across, (_PIECE_BYTES - k * n * b_bytes) // (4 * k * a_bytes)) * 4
        return Cut(1, minimum(rows, m), k, 1, 1)
    if k >= 16 * MANY and members == 1 and tiles <= threads and is_packed(a.transposed()) and is_packed(b):
        depth = minimum(_PIECE_BYTES * 3 // 4 // per_k, ceil_div(k, 2 * multiprocessors))
        num_splits = minimum(4 * multiprocessors, ceil_div(k, depth))
        return Cut(1, m, depth, minimum(threads // tiles, depth), num_splits)
    return None
