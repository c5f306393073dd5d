"""What is compiled into the masked product, and how the work is shared out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import UserFunction, static
from .._sparse.semiring import Semiring

LONG = 96  # entries in the two lists together, past which a whole warp is faster than one thread


def _nonzero(value: Any) -> Any:
    return value != 0


def _positive(value: Any) -> Any:
    return value > 0


_SELECTS = {"nonzero": _nonzero, "positive": _positive}


@static
@dataclass(frozen=True)
class Plan:
    dtype: np.dtype
    add: UserFunction
    multiply: UserFunction
    select: Any  # a UserFunction, or None for every entry
    reorder: bool
    drops: bool  # whether to record which entries had a shared k
    reads_values: bool


def plan_of(
    semiring: Semiring, dtype: np.dtype, select: Any, mask: np.dtype, drops: bool, reads_values: bool
) -> Plan:
    add, multiply = (
        UserFunction(role, getattr(semiring, role), (dtype, dtype), dtype) for role in ("add", "multiply")
    )
    chosen = None if select is None else UserFunction("select", _select(select, mask), (mask,), _dtypes.bool_)
    return Plan(dtype, add, multiply, chosen, bool(semiring.reorder), drops, reads_values)


def _select(select: Any, mask: np.dtype) -> Callable[[Any], Any]:
    if callable(select):
        return select
    if not isinstance(select, str) or select not in _SELECTS:
        kind = ValueError if isinstance(select, str) else TypeError
        raise kind(f"select is {select!r}; expected None, 'nonzero', 'positive' or a function of one number")
    if select == "positive" and mask.kind == "c":
        raise TypeError(f"select is 'positive' but the mask is {mask}; expected real values")
    return _SELECTS[select]


def group_size(rows: int, entries: int) -> int:
    """Threads to a mask row in the merge kernel: about as many as the average row has entries."""
    return min(1 << (entries // max(rows, 1)).bit_length(), 32)
