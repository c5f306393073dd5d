"""A planned mask's picture."""

from typing import Any

import numpy as np

from .._compiler import around, ceil_div
from .._dtypes import float32, widened
from .._runtime import Shape, Tensor, fetch_to_host
from ..layout._pictures import tiled_picture
from .config import PLAN_TILE
from .functions import function_of, tile_loop

_LARGEST = 64 * PLAN_TILE  # along each side: every element in it is evaluated
_DOTS = 256
_WHOLE, _PARTIAL = 0, 1  # blue and orange


def mask_picture(mask: Any, args: tuple[Any, ...], shape: Shape) -> str:
    tensors: dict[str, Tensor] = {}
    function = function_of("mask", mask, args, shape, float32, tensors)
    rows, cols = (min(length, _LARGEST) for length in shape[2:])
    keeps = np.zeros((1, rows, cols), bool)
    if function and all(shape):
        values = tuple(
            fetch_to_host(v).astype(widened(v.dtype), copy=False) if isinstance(v, Tensor) else v
            for v in function.values(tensors, shape)
        )
        if function.is_array:
            keeps[0] = values[0][0, 0, :rows, :cols]
        else:
            try:
                around(tile_loop, function.compiled, 0, 0, 0, 0, *values)(keeps, 0, 0, 0, 0, values)
            except IndexError as error:
                raise function.compiled.blame(error) from None
    colours = np.full((ceil_div(rows, PLAN_TILE), ceil_div(cols, PLAN_TILE)), -1)
    for i, j in np.ndindex(colours.shape):
        square = keeps[0, i * PLAN_TILE : (i + 1) * PLAN_TILE, j * PLAN_TILE : (j + 1) * PLAN_TILE]
        colours[i, j] = _WHOLE if square.all() else _PARTIAL if square.any() else -1
    name = getattr(mask, "__name__", "The mask")
    part = f" (its first {rows} x {cols})" * ((rows, cols) != shape[2:]) + ", batch entry 0, head 0" * (
        shape[0] * shape[1] > 1
    )
    skipped, partial, whole = ((colours == colour).sum() for colour in (-1, _PARTIAL, _WHOLE))
    caption = (
        f"{name}: {shape[2]} queries down, {shape[3]} keys across{part}. Shaded scores are kept. "
        f"Of {colours.size} tiles of {PLAN_TILE} x {PLAN_TILE}, {skipped} are skipped (blank), "
        f"{partial} are masked element by element (orange) and {whole} need no mask (blue)."
    )
    down, across = ((np.arange(min(n, _DOTS)) * 2 + 1) * n // (2 * min(n, _DOTS) or 1) for n in (rows, cols))
    return tiled_picture(
        keeps[0][np.ix_(down, across)], colours, (rows / PLAN_TILE, cols / PLAN_TILE), caption
    )
