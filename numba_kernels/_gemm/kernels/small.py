"""Many small products, and tall ones: the tile has the problem's own size, which is known only at run time.

Their matrices lie packed in memory. So whatever a block needs of an operand is one span of bytes, which it
copies as it is, 16 at a time, however awkward the lengths. The results leave as one span too.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config_thin import SmallTiling
from numba_kernels.device import (
    ACCUMULATOR,
    Divisor,
    Output,
    RegisterArray,
    commit_fetches,
    convert,
    device_function,
    fetch_chunk,
    launch_dependents,
    mma_tiles,
    multiply_add,
    narrow,
    nearest_tf32,
    register_array,
    rolled_range,
    static_range,
    struct,
    wait_fetches,
)


@struct
class Packed:
    """A, or the transpose of B. Places and strides have three axes: the member, the line and k."""

    data: Any
    strides: Any
    shared_strides: Any
    period: Divisor  # after so many chunks the copy leaves one free, to keep lanes out of each other's banks
    byte_offset: Any

    def fetch(self, shared: Any, corner: Any, lengths: Any, threads: Any) -> Any:
        """Start to copy a box of these `lengths`. Gives the place of its corner in shared memory."""
        chunk, target = (
            16 // self.data.dtype.itemsize,
            ptx.shared_pointer(shared, self.data.dtype, self.byte_offset),
        )
        start, count = np.int64(0), convert(1, np.int32)
        for axis in static_range(3):
            start += np.int64(corner[axis]) * self.strides[axis]
            count += (lengths[axis] - 1) * np.int32(self.strides[axis])
        early = np.int32(start % chunk)  # the first chunk starts that many elements before the box
        source, count = self.data + (start - early), count + early
        for place in rolled_range(cuda.threadIdx.x * chunk, count, threads * chunk):
            gaps = self.period.divmod(place // chunk)[0]
            fetch_chunk(target + (place + gaps * chunk), source + place, min(count - place, chunk))
        return ptx.pinned(target + early)


@struct
class Pieces:
    """A block forms `rows` rows of each of `members` products.

    A worker is a thread that forms 4 x 4 results of one or, by the tensor cores, a warp that forms 16 x 32.
    Where that leaves threads over and k is split anyway, `slices` of them take turns along k.
    """

    sizes: Any  # of the whole: members, rows, columns and k
    members: Divisor
    rows: Any
    depth: Any  # of k, that shared memory holds at a time
    slices: Any
    down: Divisor  # workers, for one member
    across: Divisor
    per_member: Divisor  # blocks
    per_split: Divisor
    k_per_split: Any


@struct
class _Lines:
    """The rows of A, or the columns of B, that a thread reads in shared memory."""

    data: Any
    starts: RegisterArray
    stride: Any  # along k

    def at(self, line: Any, k: Any) -> Any:
        return (self.data + k * self.stride)[self.starts[line]]


@cuda.jit
def gemm_small(tiling: SmallTiling, pieces: Pieces, a: Packed, b: Packed, out: Output) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias). Other blocks hide the wait for this one's copies."""
    shared = cuda.shared.array(0, np.uint8, alignment=16)
    launch_dependents()
    split, piece = pieces.per_split.divmod(cuda.blockIdx.x)
    group, band = pieces.per_member.divmod(piece)
    first, top, first_k = group * pieces.members.value, band * pieces.rows, split * pieces.k_per_split
    members, rows = (
        min(pieces.members.value, pieces.sizes[0] - first),
        min(pieces.rows, pieces.sizes[1] - top),
    )
    cols, last_k = pieces.sizes[2], first_k + min(pieces.k_per_split, pieces.sizes[3] - first_k)

    rest, col = pieces.across.divmod(cuda.threadIdx.x // tiling.worker.threads)
    rest, row = pieces.down.divmod(rest)
    turn, member = pieces.members.divmod(rest)
    is_active = turn < pieces.slices and member < members
    a_lines, b_lines = register_array(4, np.int32), register_array(4, np.int32)
    for i in static_range(4):
        a_line, b_line = _lines(tiling, pieces, row, col, i)
        a_lines[i] = member * a.shared_strides[0] + min(a_line, rows - 1) * a.shared_strides[1]
        b_lines[i] = member * b.shared_strides[0] + min(b_line, cols - 1) * b.shared_strides[1]

    acc = register_array((4, 4), tiling.sum_type)
    for start in rolled_range(first_k, last_k, pieces.depth):
        depth = min(pieces.depth, last_k - start)
        left = a.fetch(shared, (first, top, start), (members, rows, depth), tiling.threads)
        right = b.fetch(shared, (first, 0 * top, start), (members, cols, depth), tiling.threads)
        commit_fetches()
        wait_fetches(0)
        cuda.syncthreads()
        x, y = _Lines(left, a_lines, a.shared_strides[2]), _Lines(right, b_lines, b.shared_strides[2])
        if tiling.by_mma:
            for k in rolled_range(0, depth if is_active else 0, 16):
                _add_fragments(acc, x, y, k, depth)
        else:
            for k in range(turn, depth if is_active else 0, pieces.slices if tiling.has_slices else 1):
                _add_outer_product(acc, tiling, x, y, k)
        cuda.syncthreads()

    # The results take the operands' place, laid out as they will be in global memory.
    staged, pitch = (
        ptx.pinned(ptx.shared_pointer(shared, tiling.staged_type)),
        np.int32(out.matrix.row_stride),
    )
    count = members * rows * pitch
    if is_active:
        mine = out.member(split, first + member).window(top, 0)
        for i in static_range(4):
            for j in static_range(4):
                r, c = _result(tiling, pieces, row, col, i, j)
                if r < rows and c < pitch:
                    staged[turn * count + (member * rows + r) * pitch + c] = mine.value(r, c, acc[i, j])
    cuda.syncthreads()
    target = out.matrix.member(split, first).pointer(top, 0)
    for place in range(cuda.threadIdx.x, count - pitch + cols, tiling.threads):
        value = staged[place]
        if tiling.has_slices:  # then `out` takes plain parts of the sums
            for other in range(1, pieces.slices):
                value += staged[other * count + place]
        target[place] = value


@device_function
def _lines(tiling: SmallTiling, pieces: Pieces, row: Any, col: Any, i: Any) -> tuple[Any, Any]:
    """The i-th row of A and column of B that a thread reads, if its worker is at (`row`, `col`)."""
    if tiling.by_mma:
        group = cuda.threadIdx.x % 32 // 4
        return 16 * row + group + 8 * (i % 2), 32 * col + group + 8 * i
    # They lie far apart, so that neighbouring lanes read neighbours.
    return row + i * pieces.down.value, col + i * pieces.across.value


@device_function
def _result(tiling: SmallTiling, pieces: Pieces, row: Any, col: Any, i: Any, j: Any) -> tuple[Any, Any]:
    """The row and the column of its acc[i, j]."""
    if tiling.by_mma:
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, j)
        return 16 * row + down, 32 * col + 8 * i + across
    return row + i * pieces.down.value, col + j * pieces.across.value


@device_function
def _add_outer_product(acc: RegisterArray, tiling: SmallTiling, a: _Lines, b: _Lines, k: Any) -> None:
    x, y = register_array(4, acc.dtype), register_array(4, acc.dtype)
    for i in static_range(4):
        x[i], y[i] = convert(a.at(i, k), acc.dtype), convert(b.at(i, k), acc.dtype)
        if tiling.tf32:
            x[i], y[i] = nearest_tf32(x[i]), nearest_tf32(y[i])
    for i in static_range(4):
        for j in static_range(4):
            acc[i, j] = multiply_add(x[i], y[j], acc[i, j], acc.dtype)


@device_function
def _add_fragments(acc: RegisterArray, a: _Lines, b: _Lines, first: Any, depth: Any) -> None:
    """16 of k, by a warp. A line starts at any element, so `ldmatrix` could not read it."""
    x, y = register_array((2, 2, 2), np.float32), register_array((4, 2, 2), np.float32)
    for half in static_range(2):
        for side in static_range(2):
            k = first + 8 * half + cuda.threadIdx.x % 4 * 2 + side
            if k < depth:
                for i in static_range(2):
                    x[half, i, side] = a.at(i, k)
                for j in static_range(4):
                    y[j, half, side] = b.at(j, k)
    left, right = register_array((1, 8), a.data.dtype), register_array((4, 4), b.data.dtype)
    narrow(left, x)
    narrow(right, y)
    mma_tiles(acc.reshape(1, 4, 4), left, right)
