"""A stable radix sort of int64 keys, by one 8-bit digit after another."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._sparse.config import Carrying
from numba_kernels.device import device_function, register_array, static_range, struct, warp_prefix_sum

DIGITS = 256  # and threads in a block
WARPS, _TURNS = DIGITS // 32, 12
TILE = DIGITS * _TURNS


@struct
class Digit:
    """The key's upper half and the `low_bits` of its lower half, side by side, from bit `shift` on."""

    low_bits: Any
    shift: Any

    def whole(self, key: Any) -> Any:
        return key >> 32 << self.low_bits | key & (np.int64(1) << self.low_bits) - 1

    def of(self, key: Any) -> Any:
        return np.int32(self.whole(key) >> self.shift & DIGITS - 1)


@struct
class Keys:
    """`origins` says where each key first was; before the first pass it is not yet filled."""

    carrying: Carrying
    keys: Any
    origins: Any


@cuda.jit
def sort_few(target: Keys, keys: Any, count: Any, digit: Digit) -> None:
    """Sort a few keys in one launch: each thread counts the keys that go before its own."""
    i = np.int32(cuda.grid(1))
    if i < count:
        mine, place = digit.whole(keys[i]), 0
        for other in range(count):
            place += digit.whole(keys[other]) < mine + (other < i)
        target.keys[place] = keys[i]
        if target.carrying.origins:
            target.origins[place] = i


@cuda.jit
def count_digits(counts: Any, keys: Any, count: Any, digit: Digit) -> None:
    """Count each tile's keys into counts[digit, tile], whose prefix sums are where those keys belong."""
    shared = cuda.shared.array(0, np.int32, alignment=16)
    thread, tallies = cuda.threadIdx.x, ptx.shared_pointer(shared, np.int32)
    first, digits = cuda.blockIdx.x * TILE + thread, register_array(_TURNS, np.int32)
    for turn in static_range(_TURNS):
        if first + turn * DIGITS < count:
            digits[turn] = digit.of(keys[first + turn * DIGITS])
    tallies[thread] = 0
    cuda.syncthreads()
    for turn in static_range(_TURNS):
        if first + turn * DIGITS < count:
            ptx.atomic_add(tallies + digits[turn], 1)
    cuda.syncthreads()
    counts[thread * cuda.gridDim.x + cuda.blockIdx.x] = tallies[thread]


@cuda.jit
def deal_digits(target: Keys, source: Keys, count: Any, digit: Digit, places: Any) -> None:
    """A block sorts its tile by the digit in shared memory, so that it can write runs of neighbours.

    Each warp has consecutive keys, and numbers those of each digit. Thread d then adds up digit d.
    """
    thread, warp = cuda.threadIdx.x, cuda.threadIdx.x // 32
    shared = cuda.shared.array(0, np.uint8, alignment=16)
    staged, tallies = ptx.shared_pointer(shared, np.int64), ptx.shared_pointer(shared, np.int32, 8 * TILE)
    shifts, warp_sums = tallies + WARPS * DIGITS, tallies + (WARPS + 1) * DIGITS
    staged_origins = warp_sums + WARPS
    start = cuda.blockIdx.x * TILE
    first, held = start + warp * 32 * _TURNS, min(count - start, TILE)
    keys, ranks = register_array(_TURNS, np.int64), register_array(_TURNS, np.int32)
    for turn in static_range(_TURNS):
        keys[turn] = source.keys[min(first + 32 * turn + thread % 32, count - 1)]
    for other in static_range(WARPS):
        tallies[other * DIGITS + thread] = 0
    cuda.syncthreads()
    for turn in static_range(_TURNS):
        if first + 32 * turn < count:
            ranks[turn] = _rank_in_warp(
                tallies + warp * DIGITS, digit.of(keys[turn]), count - first - 32 * turn
            )
    cuda.syncthreads()

    by_warp, of_digit = register_array(WARPS, np.int32), 0
    for other in static_range(WARPS):
        by_warp[other] = of_digit
        of_digit += tallies[other * DIGITS + thread]
    before = warp_prefix_sum(of_digit) - of_digit
    if thread % 32 == 31:
        warp_sums[warp] = before + of_digit
    cuda.syncthreads()
    for other in range(warp):
        before += warp_sums[other]
    for other in static_range(WARPS):
        tallies[other * DIGITS + thread] = before + by_warp[other]
    shifts[thread] = places[thread * cuda.gridDim.x + cuda.blockIdx.x] - before
    cuda.syncthreads()

    for turn in static_range(_TURNS):
        i = first + 32 * turn + thread % 32
        if i < count:
            place = tallies[warp * DIGITS + digit.of(keys[turn])] + ranks[turn]
            staged[place] = keys[turn]
            if source.carrying.origins:
                staged_origins[place] = source.origins[i] if digit.shift else i
    cuda.syncthreads()
    for place in range(thread, held, DIGITS):
        key = staged[place]
        i = place + shifts[digit.of(key)]
        target.keys[i] = key
        if source.carrying.origins:
            target.origins[i] = staged_origins[place]


@device_function
def _rank_in_warp(tallies: Any, digit: Any, lanes: Any) -> Any:
    """How many of the warp's keys before this one have its digit. Only the first `lanes` have a key."""
    lane = cuda.threadIdx.x % 32
    peers = ptx.ballot(lane < lanes)
    for bit in static_range(8):
        is_set = digit & 1 << bit != 0
        peers &= ptx.ballot(is_set) ^ (0 if is_set else -1)
    earlier, before = tallies[digit], ptx.count_bits(peers & ~(np.int32(-1) << lane))
    cuda.syncwarp()
    if before == 0 and lane < lanes:
        tallies[digit] = earlier + ptx.count_bits(peers)
    cuda.syncwarp()
    return earlier + before
