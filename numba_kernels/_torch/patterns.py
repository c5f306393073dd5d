"""How an operator, which takes only tensors and numbers, finds a Blocked-ELL matrix's `Pattern`."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime import handles
from .._spmm import BlockedEll
from .._spmm.pattern import Pattern

SCHEMA = "Tensor? columns, SymInt handle, SymInt rows, SymInt cols, SymInt block_size"
_of_storage: Any = WeakIdKeyDictionary()


def pattern_of(columns: Tensor | None, handle: int, rows: int, cols: int, block_size: int) -> Pattern:
    """A `BlockedEll`'s by its handle, or a layer's from its `columns`, which are read when they change."""
    if columns is None:
        return handles.object_of(handle, "BlockedEll")
    known = _of_storage.setdefault(columns.untyped_storage(), {})
    place = columns.storage_offset(), columns.shape, columns.stride(), rows, cols, block_size
    version = 0 if columns.is_inference() else columns._version
    known_version, pattern = known.get(place, (None, None))
    if known_version != version:
        table = columns.cpu().numpy()
        if pattern is None or (table != pattern.columns).any():
            pattern = checked_pattern(columns.cpu(), rows, cols, block_size)
        known[place] = version, pattern
    return pattern


def checked_pattern(columns: Tensor, rows: int, cols: int, block_size: int) -> Pattern:
    """From `columns` on the host."""
    values = columns.new_zeros(()).expand([block_size * length for length in columns.shape])
    return BlockedEll(values, columns, (rows, cols), block_size)._pattern
