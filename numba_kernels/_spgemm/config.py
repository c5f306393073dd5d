"""What is compiled into the sparse products, and how the work is shared out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import UserFunction, ceil_div, static
from .._runtime import Architecture, if_less, maximum, minimum
from .._sparse.semiring import CompiledSemiring
from ..device._csr import CsrMatrix

LONG = 48  # entries in the two lists together, past which a merge by one thread is the slow way
HUB = 256  # entries of a mask row, past which other blocks take over
SLOT_BITS, SPARE_BITS = 13, 10
SLOTS = 1 << SLOT_BITS  # in a hash table
TABLE_BYTES = 4 * (SLOTS + (1 << SPARE_BITS))
SKEW = 16  # a list this many times longer than the other is searched, not walked
TOTALS = 4096
SUBWARP = 4  # lanes to an entry, in a small product
SMALL = 2**19  # entries in each of the three matrices
BAND, CPU_BAND = 2**25, 2**21  # mask entries


def _nonzero(value: Any) -> Any:
    return value != 0


def _positive(value: Any) -> Any:
    return value > 0


_SELECTS = {"nonzero": _nonzero, "positive": _positive}


@static
@dataclass(frozen=True)
class MaskedConfig:
    dtype: np.dtype
    add: UserFunction
    multiply: UserFunction
    select: Any  # a UserFunction, or None for every entry
    reorder: bool
    drops: bool  # whether to record which entries had a shared k
    reads_values: bool
    # For triangles, where all three are one matrix:
    tallies: bool = False  # a term also counts for its two factors
    totals: bool = False  # the entries are only added up, into `TOTALS` counters


def config_of(ring: CompiledSemiring, select: Any, mask: np.dtype, drops: bool) -> MaskedConfig:
    chosen = None if select is None else UserFunction("select", _select(select, mask), (mask,), _dtypes.bool_)
    return MaskedConfig(ring.dtype, ring.add, ring.multiply, chosen, ring.reorder, drops, ring.reads_values)


def _select(select: Any, mask: np.dtype) -> Callable[[Any], Any]:
    if callable(select):
        return select
    if not isinstance(select, str) or select not in _SELECTS:
        kind = ValueError if isinstance(select, str) else TypeError
        raise kind(f"select is {select!r}; expected None, 'nonzero', 'positive' or a function of one number")
    if select == "positive" and mask.kind == "c":
        raise TypeError(f"select is 'positive' but the mask is {mask}; expected real values")
    return _SELECTS[select]


def is_small(a: CsrMatrix, b: CsrMatrix, mask: CsrMatrix) -> bool:
    """Few entries, in rows that are mostly too short for a table to pay."""
    entries, rows = a.columns.size + b.columns.size, a.count.item() + b.count.item()
    return maximum(a.columns.size, b.columns.size, mask.columns.size) <= SMALL and entries <= 64 * rows


def group_size(rows: int, entries: int) -> int:
    """Threads to a mask row in the merge kernel: about as many as the average row has entries."""
    return minimum(1 << (entries // maximum(rows, 1)).bit_length(), 32)


@static
@dataclass(frozen=True)
class Sharing:
    """How the long entries are shared out, if they are put in `bins` at all."""

    bins: bool
    long: int = LONG
    few: int = 8  # streamed entries, which one thread looks up alone
    together: int = 4  # lookups of one thread that are under way at a time
    fewest: int = 12  # entries that pay for a table
    longest: int = SLOTS // 4  # list in a table; a longer one would clash too often
    task: int = 128  # entries, at most one for each thread
    threads: int = 256  # that share a table


def sharing_of(bins: bool) -> Sharing:
    return Sharing(bins)


def tables_per_sm(sharing: Sharing, dtype: np.dtype, arch: Architecture) -> int:
    """Wider numbers need the registers that fewer threads leave them."""
    threads = min({16: 768, 8: 1024}.get(dtype.itemsize, 1536), 1024 if arch.number == 75 else 1536)
    return min(arch.shared_bytes // (TABLE_BYTES + 1024), threads // sharing.threads)


# The full product. A warp's table has `1 << bits` slots, of which it fills at most half.
FEWEST_BITS, MOST_BITS = 7, 10
TABLE_WARPS = 2  # in a block
WAYS, MERGED_TERMS = 12, 256  # the most entries and terms of a row that one thread takes
FEW_ROWS, GUESSED_TASKS = 2**13, 3  # up to so many rows, so many tasks for each are guessed
FEW_ENTRIES, GUESSED_ENTRIES = 2**19, 8  # and up to so many entries, so many for each of the factors'
TASK_SHARE = 400  # of the entries that a row can have; a little under what the largest table holds
MOST_TASKS = 2**23  # beyond one for each row; past that the shares grow, which bounds the scratch memory
TASK_BAND = 2**22


@static
@dataclass(frozen=True)
class SpgemmConfig:
    ring: CompiledSemiring
    excludes: bool
    fills: bool  # or only counts

    def table_bytes(self, slots: Any) -> Any:
        """The keys; and to fill, the sums and a list of the columns, with a warp's worth to spare."""
        if not self.fills:
            return 4 * slots
        return (6 + self.ring.dtype.itemsize) * slots + 128


def guessed_tasks(rows: int, entries: int) -> int:
    """For an A of that size; or 0, if they are better counted."""
    return GUESSED_TASKS * (rows + entries // 32) if rows <= FEW_ROWS and entries <= FEW_ENTRIES else 0


def term_share(entries: int) -> int:
    """A task's terms, in `TASK_SHARE`s, where A has so many entries. Each task searches B's rows anew."""
    return maximum(entries // 2**14, 4)


def table_threads(config: SpgemmConfig, arch: Architecture) -> int:
    """On a multiprocessor, which limits their registers. Before sm_90 they need more than 64."""
    if config.ring.dtype.itemsize > 8 or arch.number < 90:
        return 512 if config.ring.dtype.itemsize > 8 else 640
    return 1024


def survey_shape(rows: int, entries: int, multiprocessors: int) -> tuple[int, int]:
    """The lanes to a row, and the blocks of 128. A hub wants many lanes, so only many short rows get few."""
    group = if_less(rows, 2**16, 32, maximum(group_size(rows, entries) // 2, 4))
    return group, minimum(ceil_div(rows * group, 128), 16 * multiprocessors)
