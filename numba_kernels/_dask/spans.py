"""Where an axis is cut into blocks."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from .._compiler import ceil_div
from .._dtypes import integer

Spans = list[range]  # one after the other, from 0; an axis of length 0 has one empty span
_ENTRIES = 2**22  # of an in-memory sparse operand, in an average block


def positive(name: str, value: Any) -> int | None:
    """The caller's `chunks` or `block_size`."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer, or None")
    return integer(name, value, 1)


def between(cuts: Iterable[int], length: int) -> Spans:
    edges = sorted({0, length, *(cut for cut in cuts if cut < length)})
    return [range(*pair) for pair in itertools.pairwise(edges)] or [range(0)]


def even(length: int, size: int) -> Spans:
    return between(range(0, length, max(size, 1)), length)


def by_entries(length: int, entries: int) -> int:
    """The side of a block, along an axis of a sparse matrix that stores so many entries."""
    return ceil_div(length, math.isqrt(max(entries - 1, 0) // _ENTRIES) + 1)


def choose(length: int, chunks: int | None, *wishes: Spans, multiple: int = 1) -> Spans:
    """By the caller's `chunks`, else as the operand with the shortest spans wishes."""
    spans = even(length, chunks) if chunks else min(wishes, key=lambda wish: max(map(len, wish)))
    return between((ceil_div(span.start, multiple) * multiple for span in spans), length)


def slices(spans: Iterable[range], corner: Iterable[int] = itertools.repeat(0)) -> tuple[slice, ...]:
    """The index of a block, in an array that starts at `corner`."""
    return tuple(slice(s.start - first, s.stop - first) for s, first in zip(spans, corner, strict=False))
