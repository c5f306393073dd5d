"""A stable radix sort on the host. On some CPUs `np.sort` takes longer than parsing a file."""

from typing import Any

import numpy as np

from .._compiler import native
from .._runtime import in_parallel

_BITS = 9  # of a digit
_DIGITS = 2**_BITS
_MANY = 2**13  # keys, from which the compiled loop is worth loading
_GRAIN = 2**17  # keys that pay for a thread


def _deal_loop(carries: bool) -> Any:
    def loop(
        start: int,
        stop: int,
        bounds: Any,
        all_places: Any,
        shift: int,
        keys: Any,
        dealt: Any,
        old: Any,
        new: Any,
    ) -> None:
        """Sort each segment by one digit. Its part of `all_places` is left with each digit's end."""
        for segment in range(start, stop):
            base, place = segment * _DIGITS, bounds[segment]
            for digit in range(base, base + _DIGITS):
                all_places[digit] = 0
            for i in range(bounds[segment], bounds[segment + 1]):
                all_places[base + (keys[i] >> shift & _DIGITS - 1)] += 1
            for digit in range(base, base + _DIGITS):
                place, all_places[digit] = place + all_places[digit], place
            for i in range(bounds[segment], bounds[segment + 1]):
                digit = base + (keys[i] >> shift & _DIGITS - 1)
                place = all_places[digit]
                dealt[place], all_places[digit] = keys[i], place + 1
                if carries:
                    new[place] = old[i]

    return loop


def sort_on_host(keys: np.ndarray, bits: int, with_origins: bool) -> tuple[np.ndarray, np.ndarray]:
    """Keys below `2 ** bits`, which are overwritten, in order; and if asked, where each was."""
    if len(keys) < _MANY:
        return np.sort(keys), np.argsort(keys if with_origins else keys[:0], kind="stable")
    origins = np.arange(len(keys) * with_origins)
    spare_keys, spare_origins, bounds = np.empty_like(keys), np.empty_like(origins), np.array([0, len(keys)])
    # Of many keys the top digit goes first, which leaves segments that fit the cache and can be shared out.
    splits = len(keys) > _GRAIN
    top = max(bits - _BITS, 0) if splits else bits
    for turn, shift in enumerate([top] * splits + [*range(0, top, _BITS)]):
        places = np.empty((len(bounds) - 1) * _DIGITS, np.int64)
        arrays = keys, spare_keys, origins, spare_origins
        deal = native(_deal_loop, (with_origins,), bounds, places, shift, *arrays)
        in_parallel("deal_digits_cpu", len(bounds) - 1, deal, _DIGITS * _GRAIN // len(keys) + 1)
        spare_keys, keys, spare_origins, origins = arrays
        if splits and turn == 0:
            bounds = np.r_[0, places]
    return keys, origins
