"""A stable sort by kernels, so that a matrix on the GPU never visits the host.

A key is an int64 with a number in each half. They are dealt out by one 8-bit digit after another.
"""

from collections.abc import Callable

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int32, maximum
from .config import Carrying
from .kernels.sorting import DIGITS, TILE, WARPS, Digit, Keys, count_digits, deal_digits, sort_few
from .scans import prefix_sums

_FEW = 256  # keys, for which one launch that compares all pairs is quicker than all the passes


def sort(
    call: Call,
    write: Callable[[Tensor], None],
    keys: Tensor,
    highs: int,
    lows: int,
    origins: Tensor | None = None,
) -> None:
    """Put into `keys`, in order, those that `write` puts into a tensor; and into `origins`, where it did.

    Their halves are below `highs` and `lows`. With `lows` 1, they are sorted by the upper half alone.
    """
    carrying, count = Carrying(origins is not None), as_int32(keys.size)
    low_bits = maximum(lows - 1, 0).bit_length()
    shifts = range(0, 8 * ceil_div(maximum(maximum(highs - 1, 0).bit_length() + low_bits, 1), 8), 8)
    tiles = ceil_div(keys.size, TILE)
    shared_bytes = TILE * (12 if origins else 8) + 4 * ((WARPS + 1) * DIGITS + WARPS)
    with call.scope():
        source = Keys(carrying, keys, origins or keys)
        spare = call.empty(keys.shape, int64)
        target = Keys(carrying, spare, call.empty(keys.shape, int32) if origins else spare)
        if keys.size <= _FEW or len(shifts) % 2:  # so that the last pass ends in `keys`
            source, target = target, source
        write(source.keys)
        if keys.size <= _FEW:
            call.each(sort_few, keys.size, target, source.keys, count, Digit(as_int32(low_bits), np.int32(0)))
            return
        counts = call.empty((DIGITS * tiles,), int32)
        for shift in shifts:
            with call.scope():
                digit = Digit(as_int32(low_bits), as_int32(shift))
                call.launch(count_digits, (counts, source.keys, count, digit), tiles, DIGITS, 4 * DIGITS, 4)
                args = target, source, count, digit, prefix_sums(call, counts)
                call.launch(deal_digits, args, tiles, DIGITS, shared_bytes, 4 if call.arch.has_wgmma else 2)
            source, target = target, source
