"""On the host: from tensors and numbers to the structs that kernels take."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import (
    RaggedMap,
    Tensor,
    TensorMap,
    as_int32,
    as_int64,
    as_uint32,
    ceil_to,
    maximum,
    minimum,
    suits_tensor_map,
)
from ..layout import Swizzled
from ._held_output import HeldOutput
from ._matrix import Matrix
from ._numbers import Divisor
from ._output import Output, OutputStyle, Scales
from ._schedule import Schedule, TileShape
from ._staged_output import StagedOutput, Staging
from ._tma import RaggedTensor, TmaBoxes, TmaTensor


def matrix_of(tensor: Any) -> Matrix:
    """On the host: a tensor of two to four axes, as a kernel argument."""
    outer, inner, down, across = map(as_int64, (0, 0, *tensor.steps)[-4:])
    return Matrix(
        tensor, as_int32(tensor.shape[-2]), as_int32(tensor.shape[-1]), down, across, (outer, inner)
    )


def divisor_of(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(as_int32(value), as_uint32(ceil_div(1 << shift, value)), as_uint32(shift))


def output_of(
    tensor: Any, alpha: Any, beta: Any, bias: Any = None, epilogue: Any = None, scales: Any = (None, None)
) -> Output:
    """On the host. `alpha` is a NumPy scalar of the arithmetic's type.

    `bias` has the tensor's shape, and so have the `scales` of its rows and of its columns.
    """
    pairs = (
        tensor.dtype in (*_dtypes.HALVES, _dtypes.float32, _dtypes.int32, _dtypes.float64)
        and tensor.shape[-1] % 2 == 0
        and tensor.has_aligned_rows(2 * tensor.dtype.itemsize)
    )
    by_row, by_col = (bool(bias and bias.strides[axis]) for axis in (-2, -1))
    terms = bool(alpha != 1), bool(beta != 0), pairs, bias is not None, by_row, by_col
    style = OutputStyle(alpha.dtype, *terms, epilogue, bool(scales[0]), bool(scales[1]))
    either = scales[0] or scales[1]
    factors = Scales(matrix_of(scales[0] or either), matrix_of(scales[1] or either)) if either else ()
    return Output(style, matrix_of(tensor), matrix_of(bias or tensor), alpha, beta, factors)


_BAND = 2048  # rows of the output that are walked together


def schedule_of(
    out_shape: tuple[int, ...],
    k: int,
    rows: int,
    cols: int,
    cluster: int = 1,
    k_per_split: int = 0,
    room: int = 0,
    overlaps: tuple[bool, bool] = (False, False),
    abreast: int = 1,
) -> Schedule:
    """On the host, for an output of four axes and tiles of `rows` x `cols`.

    If the kernel has `room` for so many columns, it is not compiled for `cols`. Along an axis that
    `overlaps`, the last tile moves back to end at the edge, since TMA is slow to give zeros past that.
    """
    stacked = rows * cluster // abreast
    down, across = ceil_div(out_shape[2], stacked), ceil_div(out_shape[3], cols * abreast)
    if (count := out_shape[0] * out_shape[1] * down * across) >= 2**31 - 2**16:
        raise ValueError(f"the result has {count:,} tiles; expected fewer than 2 ** 31")
    height = minimum(max(_BAND // stacked, 1), down)
    divisors = (out_shape[1], down * across, height * across, height, maximum(down % height, 1))
    numbers = as_int32(down // height), as_int32(k), as_int32(k_per_split)
    last = tuple(
        as_int32(ceil_to(maximum(length - size, 0), 8) if moves else 2**31 - 1)
        for length, size, moves in zip(out_shape[2:], (rows, cols), overlaps, strict=True)
    )
    fields: Any = (*map(divisor_of, divisors), *numbers, as_int32(cols), last)
    return Schedule(TileShape(rows, room or cols, cluster, abreast), as_int32(count), *fields)


def tma_tensor_of(
    tensor: Tensor, layout: Swizzled, cluster: int = 1, only: Any = None, tf32: bool = False
) -> TmaTensor:
    """On the host, from a tensor of up to four axes whose lines are the layout's.

    If `only` is given, a box has so many lines, though the kernel's `boxes` do not say so.
    With `tf32`, loads round to that type.
    """
    stored = tensor.transposed() if layout.by_columns else tensor
    stored = stored.without_repeats().broadcast_to((1, 1, *stored.without_repeats().shape)[-4:])
    boxes, zero = TmaBoxes(layout, layout.lines // cluster, cluster), np.int32(0)
    last = tuple(as_int32(length - 1) for length in stored.shape[:2])
    return TmaTensor(
        boxes,
        TensorMap(stored, boxes.lines if only is None else only, layout.width, tf32),
        last,
        zero,
        zero,
    )


def ragged_tensor_of(
    tensor: Tensor, layout: Swizzled, lines: int = 0, cluster: int = 1, tf32: bool = False
) -> RaggedTensor:
    """As `tma_tensor_of`, for a tensor of four axes. It can be cut between any two of the layout's lines."""
    tensor = tensor.transposed() if layout.by_columns else tensor
    boxes = TmaBoxes(layout, (lines or layout.lines) // cluster, cluster)
    tensor_map = RaggedMap(tensor, boxes.lines, layout.width, tf32)
    outer, inner, down = (as_int64(n // 16) for n in (*tensor.strides[:2], tensor_map.axes()[1][2]))
    return RaggedTensor(boxes, tensor_map, np.int64(0), as_int32(tensor.shape[2]), down, (outer, inner))


def can_stage(tensor: Tensor) -> bool:
    """Whether TMA can write this tensor."""
    narrow = tensor.dtype in (*_dtypes.HALVES, _dtypes.float32, _dtypes.int32)
    return narrow and suits_tensor_map(tensor) and tensor.shape[-1] * tensor.dtype.itemsize % 16 == 0


def staged_output_of(out: Output, staging: Staging) -> StagedOutput:
    return StagedOutput(out, tma_tensor_of(out.matrix.data, staging.tiles.layout), staging)


def held_output_of(out: Output, staging: Staging) -> HeldOutput:
    return HeldOutput(out, tma_tensor_of(out.matrix.data, staging.tiles.layout), staging)
