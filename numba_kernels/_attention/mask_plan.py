"""Finding the tiles that a mask hides.

A plan has an int32 for each square of `PLAN_TILE`: twice the number of the first square, from this one on
along the row, that is not wholly hidden; plus 1 if this one is only partly visible. There is one table with
queries as rows, and one with keys.
"""

import math
import operator
from typing import Any

from .._compiler import ceil_div
from .._dtypes import float32, int32, uint8
from .._runtime import Call, Shape, Tensor, as_int32, handles
from ..device._arguments import matrix_of
from .config import PLAN_TILE, MaskFunction
from .functions import Function, argument_of, function_of
from .kernels.mask_plan import classify_tiles, link_tiles
from .mask_picture import mask_picture


def find_tables(
    call: Call, mask: Function, tensors: dict[str, Tensor], shape: Shape, lasting: bool = False
) -> list[Tensor]:
    """By queries and by keys, each with axes of length 1 where the mask does not vary."""
    members = [length if varies else 1 for length, varies in zip(shape[:2], mask.varies, strict=True)]
    kinds = call.empty((*members, *(ceil_div(length, PLAN_TILE) for length in shape[2:])), uint8)
    if kinds.size >= 2**31:
        raise ValueError(f"the mask has {kinds.size:,} tiles; expected fewer than 2 ** 31")
    args, heads = tuple(map(argument_of, mask.values(tensors, shape))), as_int32(members[1])
    sizes = map(as_int32, (kinds.size, *shape[2:]))
    call.each(
        classify_tiles, 32 * kinds.size, MaskFunction(mask.compiled), args, matrix_of(kinds), heads, *sizes
    )
    tables = []
    for source in (kinds, kinds.transposed()):
        tables.append(table := call.empty(source.shape, int32, lasting))
        rows = math.prod(source.shape[:3])
        call.each(link_tiles, rows, matrix_of(table), matrix_of(source), heads, as_int32(rows))
    return tables


class MaskPlan:
    """What `plan_mask` gives. Pass it as `mask=`."""

    _read_by_fields = "_mask", "_args", "_shape", "_varies", "_tables"  # by a prepared call

    def __init__(
        self, mask: Any, args: tuple[Any, ...], shape: Shape, varies: Shape, tables: list[Tensor]
    ) -> None:
        self._mask, self._args, self._shape, self._tables = mask, args, shape, tuple(tables)
        self._varies, self._numba_kernels_handle = (*varies, True, True), handles.new_handle(self)

    def _use(self, shape: Shape, args: Any, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
        """The mask and its arguments. The tables go into `tensors`."""
        if args:
            raise ValueError("mask_args is given with a planned mask; expected them to go to plan_mask")
        if any(varies and n != m for varies, n, m in zip(self._varies, self._shape, shape, strict=True)):
            raise ValueError(f"mask was planned for shape {self._shape}; expected {shape}")
        tensors.update(zip(("query_table", "key_table"), self._tables, strict=False))
        return self._mask, self._args

    def __repr__(self) -> str:
        return f"<planned mask of shape {self._shape}>"

    def _repr_html_(self) -> str:
        return mask_picture(self._mask, self._args, self._shape)


def plan_mask(mask: Any, shape: tuple[int, ...], args: tuple[Any, ...] = ()) -> MaskPlan:
    """Find the hidden tiles of a mask once, for many calls. Pass the result as `mask=`.

    Parameters
    ----------
    mask : boolean array, or function `(batch, head, i, j, *args) -> bool`
    shape : (batch, heads, Lq, Lk)
        Leading axes may be left out or be 1, if the function does not use them.
    args : the function's arrays and numbers
        They are kept, not copied. If their values or the function's captured ones change, plan again.
    """
    try:
        lengths = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape is {shape!r}; expected (batch, heads, Lq, Lk)") from None
    if not 2 <= len(lengths) <= 4 or not 0 <= min(lengths) <= max(lengths) < 2**30:
        raise ValueError(f"shape is {shape!r}; expected (batch, heads, Lq, Lk), or its last axes")
    lengths, tensors = (1, 1, *lengths)[-4:], dict[str, Tensor]()
    if (function := function_of("mask", mask, args, lengths, float32, tensors)) is None:
        raise TypeError("mask is None; expected a boolean array or a function")
    with Call(None, *tensors.values()) as call:
        tables = []
        if call.backend != "cpu" and all(lengths):
            here = {name: call.input(tensor) for name, tensor in tensors.items()}
            tables = [call.constant(t, call.device) for t in find_tables(call, function, here, lengths, True)]
    return MaskPlan(mask, tuple(args), lengths, function.varies, tables)
