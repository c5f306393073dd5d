"""Numbering a graph's vertices by degree, and listing its edges as keys to sort.

`entries` are a matrix's indices as the caller stores them: `major` and `minor`, compressed or not.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import CsrMatrix, csr_key, device_function, register_array, static_range, warp_sum

HUB_DEGREE = 2**16 - 1  # past it there are too few vertices for their order to matter
RUN = 256
CHECKSUMS = 32  # so that the warps do not all add to one
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@cuda.jit
def count_ends(degrees: Any, entries: Any, stride: Any) -> None:
    """Estimate the degrees from every `stride`-th entry. Any order of the vertices gives the right result."""
    i = cuda.grid(1) * stride
    if i < entries.count:
        ptx.atomic_add(degrees + entries.minor[i], stride)
        if not entries.layout.compressed:
            ptx.atomic_add(degrees + entries.major[i], stride)


@cuda.jit
def degree_keys(keys: Any, degrees: Any, entries: Any) -> None:
    """Give each vertex a key that sorts by falling degree.

    A row's length is exact where the graph is symmetric, so the sample must be well above it to count.
    """
    i = cuda.grid(1)
    if i < entries.majors:
        degree = degrees[i]
        if entries.layout.compressed:
            degree = max(degree // 2, np.int32(entries.major[i + 1] - entries.major[i]))
        keys[i] = csr_key(HUB_DEGREE - degree if 0 <= degree < HUB_DEGREE else 0, 0)


@cuda.jit
def invert(ranks: Any, labels: Any, count: Any) -> None:
    """Invert the permutation `labels` into `ranks`."""
    i = cuda.grid(1)
    if i < count:
        ranks[labels[i]] = i


@device_function
def _scrambled(key: Any) -> Any:
    """Each bit of the key changes about half of the result's."""
    bits = np.uint64(key)
    for _ in static_range(3):
        bits = (bits ^ bits >> np.uint64(32)) * _MIXER
    return np.int64(bits ^ bits >> np.uint64(32))


@cuda.jit
def oriented_keys(
    keys: Any, listed: Any, checksums: Any, entries: Any, ranks: Any, upper: Any, seed: Any
) -> None:
    """Append the keys of the entries in the lower triangle; or, transposed, of those in the `upper`.

    The lower ones add their hashes to the checksums, and the upper ones subtract theirs.
    A warp has `RUN` entries. It finds the first and the last one's rows, and seeks the rest between those.
    """
    lane, warp = cuda.threadIdx.x % 32, np.int32(cuda.grid(1) // 32)
    if warp * RUN >= entries.count:
        return
    first, stop = warp * RUN, min(warp * RUN + RUN, entries.count)
    end = np.int32(entries.major_of(stop - 1 if lane else first))
    lowest, highest = ptx.shuffle(end, 0), ptx.shuffle(end, 1)
    mine, checksum, count = register_array(RUN // 32, np.int64), np.int64(0), np.int32(0)
    for turn in static_range(RUN // 32):
        i = first + 32 * turn + lane
        if i < stop:
            u, v = ranks[entries.major_between(i, lowest, highest)], ranks[entries.minor[i]]
            if u != v:
                key = csr_key(max(u, v), min(u, v))
                checksum += _scrambled(key + seed) * (1 if u > v else -1)
                mine[turn] = key if (u < v) == (upper != 0) else 0
        count += ptx.count_bits(ptx.ballot(mine[turn] != 0))
    checksum, place = warp_sum(checksum), np.int32(0)
    if lane == 0:
        ptx.atomic_add(checksums + warp % CHECKSUMS, checksum)
        place = ptx.fetch_add(listed, count)
    place = ptx.shuffle(place, 0)
    for turn in static_range(RUN // 32):
        peers = ptx.ballot(mine[turn] != 0)
        if mine[turn]:
            keys[place + ptx.count_bits(peers & ~(np.int32(-1) << lane))] = mine[turn]
        place += ptx.count_bits(peers)


@cuda.jit
def both_ways(keys: Any, doubled: Any, lower: CsrMatrix, count: Any, labels: Any) -> None:
    """List each edge in both directions, between the caller's vertices, as keys and values."""
    i = np.int32(cuda.grid(1))
    if i < count:
        u, v = labels[lower.row_of(i)], labels[lower.columns[i]]
        keys[i], keys[count + i] = csr_key(u, v), csr_key(v, u)
        doubled[i] = doubled[count + i] = lower.values[i]
