"""A chunk of queries and one of keys, as a one-process call that still acts on the global positions.

Offsets are arguments and never captured, so all the chunks share one compiled kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._attention.functions import Function


class Band(NamedTuple):
    """The first `queries` of a chunk against the first `keys` of another, under `window`."""

    queries: int
    keys: int
    window: tuple[int | None, int | None]
    shift: int  # the key of the chunk that is level with its query 0


def band_of(queries: int, keys: int, shift: int, left: int | None, right: int | None) -> Band | None:
    """Query i sees the keys from `i + shift - left` to `i + shift + right`. None if all are hidden.

    A call puts its last query level with its last key, and takes no negative side. Leaving out the last keys
    that no query sees, and the last queries that see no key, brings that corner into the band.
    """
    keys = keys if right is None else min(keys, queries + shift + right)
    queries = queries if left is None else min(queries, keys - shift + left)
    if queries <= 0 or keys <= 0:
        return None
    drift = keys - queries - shift
    window = None if left is None else left + drift, None if right is None else right - drift
    return Band(queries, keys, window, shift)


def _around(function: Any, code: Any, own: str, count: int, body: str, **captured: Any) -> Callable[..., Any]:
    """A function of `(batch, head, i, j, *own, *args)`, made from text because kernels take no `*args`."""
    args = "".join(f", arg{n}" for n in range(count))
    text = f"lambda batch, head, i, j, {own}{args}: {body.format(args=args)}"
    made = eval(text, {"__name__": __name__, "function": function, **captured})
    made.__code__ = made.__code__.replace(  # an error is to name the caller's function and its line
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )
    return made


def at_corner(function: Function) -> Callable[..., Any]:
    """The caller's function, for local positions. Its first four args are the chunk's global corner."""
    # A mask that names neither the batch entry nor the head is planned once for all of them.
    batch = "batch + batch0" if function.varies[0] else "batch0"
    head = "head + head0" if function.varies[1] else "head0"
    body = f"function({batch}, {head}, i + i0, j + j0{{args}})"
    return _around(
        function.compiled.function, function.compiled.code, "batch0, head0, i0, j0", len(function.args), body
    )


def no_bias(batch: Any, head: Any, i: Any, j: Any) -> int:
    return 0


def read_bias(batch: Any, head: Any, i: Any, j: Any, bias: Any) -> Any:
    """`bias` has four axes, and broadcasts."""
    shape = bias.shape
    return bias[min(batch, shape[0] - 1), min(head, shape[1] - 1), min(i, shape[2] - 1), min(j, shape[3] - 1)]


def with_alibi(bias: Callable[..., Any], count: int, dtype: np.dtype) -> Callable[..., Any]:
    """A bias of `count` args, with the slopes and the shift before them.

    The built-in ALiBi measures from the call's own diagonal, which for a chunk is the wrong one.
    """
    body = "number(function(batch, head, i, j{args})) - slopes[batch, head] * number(abs(i + shift - j))"
    return _around(bias, bias.__code__, "slopes, shift", count, body, number=dtype.type)
