"""Short forms that declare static shared memory and lay tiles over it in one step."""

import operator
from typing import Any

import numpy as np

from .. import _dtypes, ptx
from .._compiler import Reservation, reserving
from ..layout import OutputTileLayout
from ..ptx.threads import current_thread
from ._checks import require_layout
from ._output_tile import OutputTile
from ._tiles import SharedTile, SharedTiles, Tiles

_LIMIT = 48 * 1024


def _reserve(dtype: np.dtype, nbytes: int, alignment: int) -> ptx.Pointer:
    shared = current_thread().block.shared
    return ptx.Pointer(shared, shared.allocate(nbytes, alignment), dtype)


def _reservation(cls: Any, known: Any, dtype: np.dtype, nbytes: int) -> Reservation:
    if nbytes > _LIMIT:
        raise ValueError(
            f"this needs {nbytes} bytes of static shared memory; expected at most {_LIMIT} (see SharedPlan)"
        )
    return Reservation(cls, known, dtype, nbytes)


@reserving(_reserve)
def shared_tile(layout: Any) -> Any:
    """A `SharedTile`. Like `cuda.shared.array`, each place that calls this has its own memory."""
    require_layout(layout)
    return _reservation(SharedTile, layout, layout.dtype, layout.nbytes)


@reserving(_reserve)
def shared_tiles(layout: Any, count: int) -> Any:
    """Several tiles, as the stages of a pipeline: `.at(index)` gives one."""
    require_layout(layout)
    if operator.index(count) < 1:
        raise ValueError(f"count is {count}; expected 1 or more")
    return _reservation(SharedTiles, Tiles(layout, int(count), 0), layout.dtype, int(count) * layout.nbytes)


@reserving(_reserve)
def output_tile(layout: OutputTileLayout) -> Any:
    """An `OutputTile`, through which warps that have split k add up their accumulators."""
    if not isinstance(layout, OutputTileLayout):
        raise TypeError(f"layout is {layout!r}; expected a layout.OutputTileLayout")
    return _reservation(OutputTile, layout, _dtypes.float32, layout.nbytes)
