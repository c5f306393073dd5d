"""A stable sort by kernels, so that a matrix on the GPU never visits the host.

A key is an int64 with a number in each half. They are dealt out by one 8-bit digit after another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import device_function, static, static_range, struct
from .._dtypes import int32, int64
from .._runtime import Call, Tensor
from ..device._reductions import warp_prefix_sum
from .scans import prefix_sums

_DIGITS = 256  # and threads in a block
_WARPS, _TURNS = _DIGITS // 32, 12
_TILE = _DIGITS * _TURNS
_FEW = 256  # keys, for which one launch that compares all pairs is quicker than all the passes


@struct
class _Digit:
    """The key's upper half and the `low_bits` of its lower half, side by side, from bit `shift` on."""

    low_bits: Any
    shift: Any

    def whole(self, key: Any) -> Any:
        return key >> 32 << self.low_bits | key & (np.int64(1) << self.low_bits) - 1

    def of(self, key: Any) -> Any:
        return np.int32(self.whole(key) >> self.shift & _DIGITS - 1)


@static
@dataclass(frozen=True)
class _Carrying:
    origins: bool


@struct
class _Keys:
    """`origins` says where each key first was; before the first pass it is not yet filled."""

    carrying: _Carrying
    keys: Any
    origins: Any


@cuda.jit
def sort_few(target: _Keys, keys: Any, count: Any, digit: _Digit) -> None:
    i = np.int32(ptx.thread_index())
    if i < count:
        mine, place = digit.whole(keys[i]), 0
        for other in range(count):
            place += digit.whole(keys[other]) < mine + (other < i)
        target.keys[place] = keys[i]
        if target.carrying.origins:
            target.origins[place] = i


@cuda.jit
def count_digits(counts: Any, keys: Any, count: Any, digit: _Digit) -> None:
    """counts[digit, tile]. Their prefix sums are where each tile's keys of each digit belong."""
    thread, tallies = cuda.threadIdx.x, ptx.shared_memory(int32, 0)
    first, digits = cuda.blockIdx.x * _TILE + thread, ptx.register_array(_TURNS, int32)
    for turn in static_range(_TURNS):
        if first + turn * _DIGITS < count:
            digits[turn] = digit.of(keys[first + turn * _DIGITS])
    tallies[thread] = 0
    cuda.syncthreads()
    for turn in static_range(_TURNS):
        if first + turn * _DIGITS < count:
            ptx.atomic_add(tallies + digits[turn], 1)
    cuda.syncthreads()
    counts[thread * cuda.gridDim.x + cuda.blockIdx.x] = tallies[thread]


@cuda.jit
def deal_digits(target: _Keys, source: _Keys, count: Any, digit: _Digit, places: Any) -> None:
    """A block sorts its tile by the digit in shared memory, so that it can write runs of neighbours.

    Each warp has consecutive keys, and numbers those of each digit. Thread d then adds up digit d.
    """
    thread, warp = cuda.threadIdx.x, cuda.threadIdx.x // 32
    staged, tallies = ptx.shared_memory(int64, 0), ptx.shared_memory(int32, 8 * _TILE)
    shifts, warp_sums = tallies + _WARPS * _DIGITS, tallies + (_WARPS + 1) * _DIGITS
    staged_origins = warp_sums + _WARPS
    start = cuda.blockIdx.x * _TILE
    first, held = start + warp * 32 * _TURNS, min(count - start, _TILE)
    keys, ranks = ptx.register_array(_TURNS, int64), ptx.register_array(_TURNS, int32)
    for turn in static_range(_TURNS):
        keys[turn] = source.keys[min(first + 32 * turn + thread % 32, count - 1)]
    for other in static_range(_WARPS):
        tallies[other * _DIGITS + thread] = 0
    cuda.syncthreads()
    for turn in static_range(_TURNS):
        if first + 32 * turn < count:
            ranks[turn] = _rank_in_warp(
                tallies + warp * _DIGITS, digit.of(keys[turn]), count - first - 32 * turn
            )
    cuda.syncthreads()

    by_warp, of_digit = ptx.register_array(_WARPS, int32), 0
    for other in static_range(_WARPS):
        by_warp[other] = of_digit
        of_digit += tallies[other * _DIGITS + thread]
    before = warp_prefix_sum(of_digit) - of_digit
    if thread % 32 == 31:
        warp_sums[warp] = before + of_digit
    cuda.syncthreads()
    for other in range(warp):
        before += warp_sums[other]
    for other in static_range(_WARPS):
        tallies[other * _DIGITS + thread] = before + by_warp[other]
    shifts[thread] = places[thread * cuda.gridDim.x + cuda.blockIdx.x] - before
    cuda.syncthreads()

    for turn in static_range(_TURNS):
        i = first + 32 * turn + thread % 32
        if i < count:
            place = tallies[warp * _DIGITS + digit.of(keys[turn])] + ranks[turn]
            staged[place] = keys[turn]
            if source.carrying.origins:
                staged_origins[place] = source.origins[i] if digit.shift else i
    cuda.syncthreads()
    for place in range(thread, held, _DIGITS):
        key = staged[place]
        i = place + shifts[digit.of(key)]
        target.keys[i] = key
        if source.carrying.origins:
            target.origins[i] = staged_origins[place]


@device_function
def _rank_in_warp(tallies: Any, digit: Any, lanes: Any) -> Any:
    """How many of the warp's keys before this one have its digit. Only the first `lanes` have a key."""
    lane = ptx.thread_id() % 32
    peers = ptx.ballot(lane < lanes)
    for bit in static_range(8):
        is_set = digit & 1 << bit != 0
        peers &= ptx.ballot(is_set) ^ (0 if is_set else -1)
    earlier, before = tallies[digit], ptx.count_bits(peers & ~(np.int32(-1) << lane))
    ptx.warp_barrier()
    if before == 0 and lane < lanes:
        tallies[digit] = earlier + ptx.count_bits(peers)
    ptx.warp_barrier()
    return earlier + before


def sort(
    call: Call,
    write: Callable[[Tensor], None],
    keys: Tensor,
    highs: int,
    lows: int,
    origins: Tensor | None = None,
) -> None:
    """Put into `keys`, in order, those that `write` puts into a tensor; and into `origins`, where it did.

    Their halves are below `highs` and `lows`. With `lows` 1, they are sorted by the upper half alone.
    """
    carrying, count = _Carrying(origins is not None), np.int32(keys.size)
    low_bits = max(lows - 1, 0).bit_length()
    shifts = range(0, max(max(highs - 1, 0).bit_length() + low_bits, 1), 8)
    tiles = -(-keys.size // _TILE)
    shared_bytes = _TILE * (12 if origins else 8) + 4 * ((_WARPS + 1) * _DIGITS + _WARPS)
    with call.scope():
        source = _Keys(carrying, keys, origins or keys)
        spare = call.empty(keys.shape, int64)
        target = _Keys(carrying, spare, call.empty(keys.shape, int32) if origins else spare)
        if keys.size <= _FEW or len(shifts) % 2:  # so that the last pass ends in `keys`
            source, target = target, source
        write(source.keys)
        if keys.size <= _FEW:
            call.each(
                sort_few, keys.size, target, source.keys, count, _Digit(np.int32(low_bits), np.int32(0))
            )
            return
        counts = call.empty((_DIGITS * tiles,), int32)
        for shift in shifts:
            with call.scope():
                digit = _Digit(np.int32(low_bits), np.int32(shift))
                call.launch(count_digits, (counts, source.keys, count, digit), tiles, _DIGITS, 4 * _DIGITS, 4)
                args = target, source, count, digit, prefix_sums(call, counts)
                call.launch(deal_digits, args, tiles, _DIGITS, shared_bytes, 4 if call.arch.has_wgmma else 2)
            source, target = target, source
