"""Five plain kernels, each with the arguments and the index maths of a well-known original.

They are meant to be read, and are not tuned. Launch one as `kernel[grid, block](*args)`, or with no GPU as
`numba_kernels.simulate(kernel)[grid, block](*args)`. docs/originals.md has an example of each, and leads to
the tuned kernel that grew from it.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import device

__all__ = ["bellmm", "mma_fragments", "mxmT_masked", "register_array", "smem_tile_o"]

_NO_TRANSPOSE, _CONJUGATE_TRANSPOSE = 0, 2
_ROW_MAJOR = 0


@cuda.jit
def bellmm(
    trans_A: int, trans_B: int, Mb: int, N: int, alpha: Any,
    bell_cols: int, bell_block_dim: int, bell_col_ind: Any, bell_val: Any,
    dense_B: Any, ldb: int, order_B: int,
    beta: Any, dense_C: Any, ldc: int, order_C: int,
    idx_base: int,
) -> None:  # fmt: skip
    """C = alpha * A @ op(B) + beta * C for a Blocked-ELL A, after rocSPARSE's general `bellmm`.

    Launch it as `bellmm[(Mb, ceil(N / y)), (x, y)]`, with any x and y. A thread block forms y columns of one
    block row of C. Each thread takes one of those columns, and every x-th row.

    All arrays have one axis, and the arguments with no stated type are integers. The values of A, B and C
    are float32, float64, complex64 or complex128.

    Parameters
    ----------
    trans_A : 0, or 2 to conjugate A. As in the original, A is never transposed.
    trans_B : op(B) is B for 0, its transpose for 1, and its conjugate transpose for 2.
    Mb, N : C has `Mb * bell_block_dim` rows and N columns.
    alpha, beta : numbers. The sum is at least as wide as `alpha`, so pass `np.float32` to stay in float32.
        Where `beta` is 0, C is not read.
    bell_cols : the values stored for each row of A, which is its slots times `bell_block_dim`.
    bell_block_dim : the side of A's square blocks. op(B) must have a row for each column of each block.
    bell_col_ind : integers, `(Mb, slots)` flattened by rows: the block column of each slot, plus `idx_base`.
        The first that is below `idx_base` ends its block row.
    bell_val : `(Mb * bell_block_dim, bell_cols)` flattened by rows: a block row's blocks, side by side.
    dense_B, dense_C : B, as it is before `op`, and C, each flattened in its own order.
    ldb, ldc : the elements from the start of one row, or column, to the start of the next.
    order_B, order_C : 0 for row-major, 1 for column-major.
    idx_base : 0 or 1.
    """
    block_row, col = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    if block_row >= Mb or col >= N:
        return
    # Transposing B and changing its order each swap its strides, so the two together cancel.
    b_is_by_rows = (order_B == _ROW_MAJOR) == (trans_B == _NO_TRANSPOSE)
    b_down, b_across = (ldb, 1) if b_is_by_rows else (1, ldb)
    c_down, c_across = (ldc, 1) if order_C == _ROW_MAJOR else (1, ldc)
    slots, top = bell_cols // bell_block_dim, block_row * bell_block_dim

    for row in range(top + cuda.threadIdx.x, top + bell_block_dim, cuda.blockDim.x):
        total = type(alpha)(0)
        for slot in range(slots):
            block_col = bell_col_ind[block_row * slots + slot] - idx_base
            if block_col < 0:
                break
            for k in range(bell_block_dim):
                a = bell_val[row * bell_cols + slot * bell_block_dim + k]
                b = dense_B[(block_col * bell_block_dim + k) * b_down + col * b_across]
                a = a.conjugate() if trans_A == _CONJUGATE_TRANSPOSE else a
                b = b.conjugate() if trans_B == _CONJUGATE_TRANSPOSE else b
                total += a * b
        place = row * c_down + col * c_across
        # A C that was never written may hold NaN, which multiplying by 0 would keep.
        dense_C[place] = alpha * total if beta == 0 else alpha * total + beta * dense_C[place]


@cuda.jit
def mxmT_masked(
    Ap: Any, Aj: Any, Ax: Any,
    Bp: Any, Bj: Any, Bx: Any,
    maskp: Any, maskj: Any, maskx: Any,
    Rx: Any, init: Any, n: int,
) -> None:  # fmt: skip
    """R = init + A @ B.T at the stored entries of a mask, after spla's `mxmT_masked`.

    Launch it as `mxmT_masked[blocks, (x, y)]`, with any three numbers; `[n, (1, 32)]` gives each row a warp.
    The grid's threads along x stride over the rows, and the y threads of a row stride over its entries.

    Parameters
    ----------
    Ap, Aj, Ax : `indptr`, `indices` and `data` of A, an n x k CSR matrix whose rows are sorted and have no
        repeated column. Indices are int32, uint32 or int64. Values are 32- or 64-bit floats or integers.
    Bp, Bj, Bx : the same of B, which is m x k.
    maskp, maskj, maskx : the same of the n x m mask, which need not be sorted. An entry whose value is 0 is
        not selected, and its result is `init`.
    Rx : receives one result for each stored entry of the mask, so R has `maskp` and `maskj` as its pattern.
    init : the number that each sum starts from. Pass `np.float32` to stay in float32.
    n : the number of rows of A and of the mask.
    """
    for row in range(cuda.grid(1), n, cuda.gridsize(1)):
        a_start, a_end = Ap[row], Ap[row + 1]
        for entry in range(maskp[row] + cuda.threadIdx.y, maskp[row + 1], cuda.blockDim.y):
            col, total = maskj[entry], init
            if maskx[entry] != 0:
                a, b, b_end = a_start, Bp[col], Bp[col + 1]
                # Both rows are sorted, so the smaller of two columns cannot come later in the other row.
                while a < a_end and b < b_end:
                    if Aj[a] == Bj[b]:
                        total += Ax[a] * Bx[b]
                        a += 1
                        b += 1
                    elif Aj[a] < Bj[b]:
                        a += 1
                    else:
                        b += 1
            Rx[entry] = total


@cuda.jit
def smem_tile_o(partials: Any, out: Any) -> None:
    """out = partials.sum(axis=0) through swizzled shared memory, after FlashAttention's `Smem_tile_o`.

    Launch it as `smem_tile_o[1, 32 * warps]`. Warps that have split the keys each hold a partial output, in
    the layout of `mma.sync`'s accumulators. They store these side by side, two floats a thread. Then each
    thread loads four neighbouring floats from every warp's share, and adds the shares up.

    Parameters
    ----------
    partials : float32 of shape `(warps, 16, width)`, with 4 or 8 warps and a width of 16, 32, 64 or 128.
        For another number or width, the simulator raises ValueError and a GPU writes nothing.
    out : float32 of shape `(16, width)`.
    """
    warps, _, width = partials.shape
    if warps not in (4, 8) or width not in (16, 32, 64, 128) or cuda.blockDim.x != 32 * warps:
        raise ValueError("expected 4 or 8 partial outputs, a warp for each, and a width of 16, 32, 64 or 128")
    # All 16 rows could take 64 KiB, which Numba's launcher cannot give, so they go eight at a time.
    tile = cuda.shared.array((8, 8 * 128), np.float32)
    thread = cuda.threadIdx.x
    lane, warp = thread % 32, thread // 32

    # Writes count columns in pairs. A lane's number holds its row, so each row starts in other banks.
    pairs_per_warp = width // 2
    write_row = (thread & 0x1C) // 4
    write_col = warp * pairs_per_warp + lane % pairs_per_warp
    # Reads count columns in fours.
    threads_per_row = width // 4
    rows_per_read = cuda.blockDim.x // threads_per_row
    col = thread % threads_per_row

    for top in range(0, 16, 8):
        for accumulator in range(width // 8):
            for i in range(2):
                value = partials[warp, top + write_row, 8 * accumulator + 2 * (lane % 4) + i]
                tile[write_row, 2 * (write_col ^ (4 * accumulator)) + i] = value
        cuda.syncthreads()

        # A narrow tile has fewer fours than the block has threads, so some threads read nothing.
        for read_row in range(thread // threads_per_row, 8, rows_per_read):
            read_col = col ^ (2 * (read_row % min(width // 8, 8)))  # This undoes the writes' swizzle.
            for i in range(4):
                total = np.float32(0)
                for share in range(warps):
                    total += tile[read_row, share * width + 4 * read_col + i]
                out[top + read_row, 4 * col + i] = total
        cuda.syncthreads()  # The next rows must not overwrite what a slower warp still reads.


@cuda.jit
def mma_fragments(a: Any, b: Any, c: Any) -> None:
    """c += a @ b by one `mma.sync`, with the fragment layouts of MLIR's NVGPU dialect.

    Launch it as `mma_fragments[1, 32]`. The type of `a` chooses the instruction.

    Parameters
    ----------
    a, b : float16 of shapes `(16, 16)` and `(16, 8)`, for m16n8k16. Or float32 of shapes `(16, 4)` and
        `(4, 8)`, for m16n8k4, which needs sm_80 and cuts each value to tf32's 10 bits of mantissa.
    c : float32 of shape `(16, 8)`.
    """
    # The PTX manual calls these groupID and threadID_in_group.
    group, member = cuda.threadIdx.x >> 2, cuda.threadIdx.x % 4
    acc = device.register_array(4, np.float32)
    for i in device.static_range(4):
        acc[i] = c[group + 8 * (i // 2), 2 * member + i % 2]

    if isinstance(a[0, 0], np.float32):
        a_tf32 = device.make_array(a[group, member], a[group + 8, member])
        device.mma(acc, a_tf32, device.make_array(b[member, group]))
    else:
        # A register holds two halves, which are neighbours along k.
        a_halves, b_halves = device.register_array(8, np.float16), device.register_array(4, np.float16)
        for i in device.static_range(8):
            a_halves[i] = np.float32(a[group + 8 * (i // 2 % 2), 2 * member + i % 2 + 8 * (i // 4)])
        for i in device.static_range(4):
            b_halves[i] = np.float32(b[2 * member + i % 2 + 8 * (i // 2), group])
        device.mma(acc, a_halves, b_halves)

    for i in device.static_range(4):
        c[group + 8 * (i // 2), 2 * member + i % 2] = acc[i]


@cuda.jit
def register_array(matrix: Any, vectors: Any, steps: int) -> None:
    """Multiply each vector by a matrix `steps` times, in registers, after Composable Kernel's `ck::Array`.

    Launch it as `register_array[ceil(n / threads), threads]`, with any number of threads. Each thread takes
    one vector.

    Parameters
    ----------
    matrix : of shape `(4, 4)`, and of the type of `vectors`.
    vectors : 32- or 64-bit floats or integers of shape `(n, 4)`. Each step replaces a row x by `matrix @ x`.
    steps : an integer, 0 or more.
    """
    row = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if row >= len(vectors):
        return
    x = device.make_array(vectors[row, 0], vectors[row, 1], vectors[row, 2], vectors[row, 3])
    y = device.register_array(len(x), x.dtype)
    for _ in range(steps):
        y.fill(0)
        # Registers have no addresses, so each index must be a constant once the loops are unrolled.
        for i in device.static_range(len(y)):
            for j, value in enumerate(x):
                y[i] += matrix[i, j] * value
        x.assign(y)  # This copies the elements, as `=` does in C++; `x = y` would only rename.
    for i in device.static_range(len(x)):
        vectors[row, i] = x[i]
