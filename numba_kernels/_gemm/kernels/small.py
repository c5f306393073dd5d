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
    Divisor,
    Output,
    RegisterArray,
    commit_fetches,
    convert,
    device_function,
    fetch_chunk,
    launch_dependents,
    multiply_add,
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
        return target + early


@struct
class Pieces:
    """A block forms `rows` rows of each of `members` products. A thread forms 4 x 4 results of one.

    Where that leaves threads over and k is split anyway, `slices` of them take turns along k.
    """

    sizes: Any  # of the whole: members, rows, columns and k
    members: Divisor
    rows: Any
    depth: Any  # of k, that shared memory holds at a time
    slices: Any
    down: Divisor  # threads, for one member
    across: Divisor
    per_member: Divisor  # blocks
    per_split: Divisor
    k_per_split: Any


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

    # A thread's rows lie far apart, and so do its columns, so that neighbouring lanes read neighbours.
    rest, col = pieces.across.divmod(cuda.threadIdx.x)
    rest, row = pieces.down.divmod(rest)
    turn, member = pieces.members.divmod(rest)
    is_active = turn < pieces.slices and member < members
    a_lines, b_lines = register_array(4, np.int32), register_array(4, np.int32)
    for i in static_range(4):
        line = min(row + i * pieces.down.value, rows - 1)
        a_lines[i] = member * a.shared_strides[0] + line * a.shared_strides[1]
        line = min(col + i * pieces.across.value, cols - 1)
        b_lines[i] = member * b.shared_strides[0] + line * b.shared_strides[1]

    acc = register_array((4, 4), tiling.sum_type)
    for start in rolled_range(first_k, last_k, pieces.depth):
        depth = min(pieces.depth, last_k - start)
        left = a.fetch(shared, (first, top, start), (members, rows, depth), tiling.threads)
        right = b.fetch(shared, (first, 0 * top, start), (members, cols, depth), tiling.threads)
        commit_fetches()
        wait_fetches(0)
        cuda.syncthreads()
        for k in range(turn, depth if is_active else 0, pieces.slices):
            x, y = register_array(4, tiling.sum_type), register_array(4, tiling.sum_type)
            _read(x, left + k * a.shared_strides[2], a_lines, tiling)
            _read(y, right + k * b.shared_strides[2], b_lines, tiling)
            for i in static_range(4):
                for j in static_range(4):
                    acc[i, j] = multiply_add(x[i], y[j], acc[i, j], tiling.sum_type)
        cuda.syncthreads()

    # The results take the operands' place, laid out as they will be in global memory.
    staged, pitch = ptx.shared_pointer(shared, out.matrix.data.dtype), np.int32(out.matrix.row_stride)
    count = members * rows * pitch
    if is_active:
        mine = out.member(split, first + member).window(top, 0)
        for i in static_range(4):
            for j in static_range(4):
                r, c = row + i * pieces.down.value, col + j * pieces.across.value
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
def _read(into: RegisterArray, source: Any, lines: RegisterArray, tiling: SmallTiling) -> None:
    for i in static_range(4):
        into[i] = convert(source[lines[i]], into.dtype)
        if tiling.tf32:
            into[i] = nearest_tf32(into[i])
