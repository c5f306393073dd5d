"""Tiles in static shared memory, for kernels that are launched Numba's usual way."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes, ptx
from .._compiler import Reservation, reserving, static, struct
from ..layout import OutputTileLayout, Padded, Swizzled
from ._output_tile import OutputTile
from ._tiles import SharedTile

_LIMIT = 48 * 1024


def _reserve(dtype: np.dtype, nbytes: int, alignment: int) -> ptx.Pointer:
    shared = ptx.current_thread().block.shared
    return ptx.Pointer(shared, shared.allocate(nbytes, alignment), dtype)


def _reservation(cls: Any, known: Any, dtype: np.dtype, nbytes: int) -> Reservation:
    if nbytes > _LIMIT:
        raise ValueError(
            f"this needs {nbytes} bytes of static shared memory; expected at most {_LIMIT} (see SharedPlan)"
        )
    return Reservation(cls, known, dtype, nbytes)


def _require_layout(layout: Any) -> None:
    if not isinstance(layout, Swizzled | Padded):
        raise TypeError(f"layout is {layout!r}; expected a layout.Swizzled or a layout.Padded")


@reserving(_reserve)
def shared_tile(layout: Any) -> Any:
    """A `SharedTile`. Like `cuda.shared.array`, each place that calls this has its own memory."""
    _require_layout(layout)
    return _reservation(SharedTile, layout, layout.dtype, layout.nbytes)


@static
@dataclass(frozen=True)
class _Row:
    layout: Any
    count: int


@struct
class _Stages:
    row: _Row
    data: Any

    def at(self, index: Any) -> SharedTile:
        ptx.expect_below("the tile's index", index, self.row.count)
        return SharedTile(self.row.layout, self.data + index * self.row.layout.size)


@reserving(_reserve)
def shared_tiles(layout: Any, count: int) -> Any:
    """Several tiles, as the stages of a pipeline: `.at(index)` gives one."""
    _require_layout(layout)
    if operator.index(count) < 1:
        raise ValueError(f"count is {count}; expected 1 or more")
    return _reservation(_Stages, _Row(layout, int(count)), layout.dtype, int(count) * layout.nbytes)


@reserving(_reserve)
def output_tile(layout: OutputTileLayout) -> Any:
    """An `OutputTile`, through which warps that have split k add up their accumulators."""
    if not isinstance(layout, OutputTileLayout):
        raise TypeError(f"layout is {layout!r}; expected a layout.OutputTileLayout")
    return _reservation(OutputTile, layout, _dtypes.float32, layout.nbytes)
