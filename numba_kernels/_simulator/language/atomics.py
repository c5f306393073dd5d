"""`cuda.atomic`, and the loads and stores with a cache hint."""

import operator
import sys
from collections.abc import Callable
from typing import Any

from ..._compiler import as_element
from ...ptx.threads import current_thread
from ..sites import site_of
from .samples import giving

_of_the_array = giving(lambda array, *_: array.dtype.type(1))


def _whole(index: Any) -> Any:
    """Numba's atomics convert their indices, even from floats."""
    return tuple(map(int, index)) if isinstance(index, tuple) else int(index)


def _meet(array: Any, index: Any, operation: str) -> tuple[Any, int]:
    thread, site = current_thread(), site_of(sys._getframe(2))
    if (address := array.locate(index, thread, site)) is None:
        raise TypeError(f"the index is {index}; expected that of one element of {array.ndim} axes")
    thread.acquire(array.memory, address)
    array.memory.note(thread, address, array.itemsize, operation, site)
    return thread, address


def _atomic(combine: Callable[..., Any], may_poll: bool = False) -> Callable[..., Any]:
    @_of_the_array
    def update(array: Any, index: Any, *values: Any) -> Any:
        thread, address = _meet(array, index := _whole(index), "atom")
        old, dtype = array.data[index], array.dtype
        array.data[index] = new = combine(old, *(dtype.type(as_element(value, dtype)) for value in values))
        thread.release(array.memory, address)
        if may_poll and new == old:
            thread.launch.poll(thread)
        else:
            thread.launch.polls = 0
            thread.give_way()
        return old

    return update


_cas = _atomic(lambda old, expected, new: new if old == expected else old, may_poll=True)
ATOMICS = {
    "add": _atomic(operator.add, may_poll=True),
    "sub": _atomic(operator.sub, may_poll=True),
    "and_": _atomic(operator.and_, may_poll=True),
    "or_": _atomic(operator.or_, may_poll=True),
    "xor": _atomic(operator.xor, may_poll=True),
    "inc": _atomic(lambda old, most: 0 if old >= most else old + 1),
    "dec": _atomic(lambda old, most: most if old == 0 or old > most else old - 1),
    "min": _atomic(min),  # a NaN on either side leaves the element as it is
    "max": _atomic(max),
    "nanmin": _atomic(lambda old, new: new if old != old and new == new else min(old, new)),
    "nanmax": _atomic(lambda old, new: new if old != old and new == new else max(old, new)),
    "exch": _atomic(lambda old, new: new, may_poll=True),
    "cas": _cas,
    "compare_and_swap": _of_the_array(lambda array, expected, new: _cas(array, 0, expected, new)),
}


@_of_the_array
def _load_anew(array: Any, index: Any) -> Any:
    """`ldcv` is Numba's volatile load: who asks for it knows that others write the element."""
    thread, _ = _meet(array, index, "ld.relaxed")
    value = array.data[index]
    thread.launch.poll(thread)
    return value


def _store(array: Any, index: Any, value: Any) -> None:
    array[index] = as_element(value, array.dtype)


CACHE_HINTS = {
    **{name: _of_the_array(lambda array, index: array[index]) for name in ("ldca", "ldcg", "ldcs", "ldlu")},
    **dict.fromkeys(("stcg", "stcs", "stwb", "stwt"), _store),
    "ldcv": _load_anew,
}
