"""The triangles of a small graph with no sort: a hash set of the edges, in which each wedge is looked up.

Each edge is listed at its end of lesser degree. Two edges in one list are a wedge, and every triangle closes
exactly one. The kernels are queued behind the check of the indices, and do nothing if that has found a fault.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import csr_key, rolled_range, struct, warp_prefix_sum, warp_sum

LANES = 4  # to an edge
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@struct
class EdgeSet:
    """`entries` are a matrix's indices as the caller stores them. What is not by entry starts as zeros."""

    entries: Any
    faults: Any  # not 0 if the indices are damaged
    total: Any
    listed: Any  # the room that has been given out in `lists`
    bits: Any
    slots: Any  # `1 << bits` keys of edges, with 0 for none
    degrees: Any
    lengths: Any  # by vertex: of its list
    starts: Any
    lists: Any
    owners: Any  # by entry: its row; and later, the vertex that lists it
    places: Any  # by entry: its position in that list, or 0 for a repeat

    def _home(self, key: Any) -> Any:
        return np.int32(np.uint64(key) * _MIXER >> np.uint64(64 - self.bits))

    def insert(self, u: Any, v: Any) -> Any:
        """Whether the edge is new."""
        key = csr_key(max(u, v), min(u, v))
        slot = self._home(key)
        old = ptx.compare_and_swap(self.slots + slot, 0, key)
        while old != 0 and old != key:
            slot = slot + 1 & (1 << self.bits) - 1
            old = ptx.compare_and_swap(self.slots + slot, 0, key)
        return old == 0

    def has(self, u: Any, v: Any) -> Any:
        key = csr_key(max(u, v), min(u, v))
        slot = self._home(key)
        held = self.slots[slot]
        while held != 0 and held != key:
            slot = slot + 1 & (1 << self.bits) - 1
            held = self.slots[slot]
        return held != 0


@cuda.jit
def wedges_count_ends(edges: EdgeSet) -> None:
    """Count each entry at both its ends."""
    i = np.int32(cuda.grid(1))
    if i < edges.entries.count and not edges.faults[0]:
        row = edges.owners[i] = np.int32(edges.entries.major_of(i))
        ptx.atomic_add(edges.degrees + row, 1)
        ptx.atomic_add(edges.degrees + edges.entries.minor[i], 1)


@cuda.jit
def wedges_make_room(edges: EdgeSet) -> None:
    """Give each vertex room for all its entries. The lists lie in any order, so a warp's scan will do."""
    i = cuda.grid(1)
    degree = edges.degrees[i] if i < edges.entries.majors else np.int32(0)
    through = warp_prefix_sum(degree)
    before = ptx.fetch_add(edges.listed, through) if cuda.threadIdx.x % 32 == 31 else np.int32(0)
    before = ptx.shuffle(before, 31)
    if i < edges.entries.majors:
        edges.starts[i] = before + through - degree


@cuda.jit
def wedges_list_edges(edges: EdgeSet) -> None:
    """Of an edge's entries, the one that gets it into the set lists it."""
    i = cuda.grid(1)
    if i < edges.entries.count and not edges.faults[0]:
        u, v, place = edges.owners[i], np.int32(edges.entries.minor[i]), np.int32(0)
        if u != v and edges.insert(u, v):
            if csr_key(edges.degrees[u], u) > csr_key(edges.degrees[v], v):
                u, v = v, u
            place = ptx.fetch_add(edges.lengths + u, 1)
            edges.lists[edges.starts[u] + place] = v
        edges.owners[i], edges.places[i] = u, place


@cuda.jit
def wedges_close(edges: EdgeSet) -> None:
    """A subwarp takes an edge, and tries its wedges with those before it in its list."""
    count = np.int64(0)
    for i in range(
        cuda.grid(1) // LANES, 0 if edges.faults[0] else edges.entries.count, cuda.gridsize(1) // LANES
    ):
        place = edges.places[i]
        if place:
            others = edges.lists + edges.starts[edges.owners[i]]
            for earlier in rolled_range(cuda.threadIdx.x % LANES, place, LANES):
                count += edges.has(others[place], others[earlier])
    count = warp_sum(count)
    if cuda.threadIdx.x % 32 == 0 and count:
        ptx.atomic_add(edges.total, count)
