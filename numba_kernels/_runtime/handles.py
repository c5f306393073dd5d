"""Numbers that stand for objects where only numbers can go, as in a PyTorch operator's arguments."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
_unused = itertools.count(2)  # torch.compile treats 0 and 1 apart


def new_handle(thing: Any) -> int:
    objects[handle := next(_unused)] = thing
    return handle


def object_of(handle: int, what: str) -> Any:
    if (thing := objects.get(handle)) is None:
        raise RuntimeError(f"the {what} no longer exists; keep it until the backward pass has run")
    return thing
