"""What happens to a score on its way to the softmax, and to a weight after it."""

import math
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import convert, device_function, static_range
from ..device._fragments import ACCUMULATOR
from ..ptx import RegisterArray
from .masking import Visibility

LOG2_E = math.log2(math.e)


@device_function
def prepare_scores(
    scores: RegisterArray, slopes: RegisterArray, seen: Visibility, row: Any, col: Any
) -> None:
    """From a warp's q @ k.T at (row, col) to masked scores, which `to_base_2` times gives the exponents.

    With a softcap, `slopes` gets that function's derivative, unless it is empty.
    """
    options, rules = seen.options, seen.rules
    if options.modifies:
        down, across = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
        for i in static_range(scores.shape[0]):
            for j in static_range(scores.shape[1]):
                for n in static_range(4):
                    head, query, key = seen.place(
                        row + down + 16 * i + n // 2 * 8, col + across + 8 * j + n % 2
                    )
                    score = scores[i, j, n] * rules.scale
                    if options.softcap:
                        capped = math.tanh(score * (1 / rules.softcap))
                        score = rules.softcap * capped
                        if slopes.size:
                            slopes[i, j, n] = 1 - capped * capped
                    if options.alibi:
                        slope = convert(rules.slopes.pointer(seen.batch, head)[0], options.dtype)
                        score -= slope * convert(abs(query + seen.shift() - key), options.dtype)
                    if options.bias is not None:
                        score += options.bias(seen.batch, head, query, key, *rules.bias_args)
                    scores[i, j, n] = score
    seen.hide(scores, row, col)


@device_function
def to_base_2(seen: Visibility) -> Any:
    """The hardware's exponential is base 2."""
    if seen.options.modifies:
        return convert(LOG2_E, seen.options.dtype)
    return seen.rules.scale * LOG2_E


@device_function
def _mix(bits: Any) -> Any:
    """A bijection on uint32 in which every bit of the input moves about half the bits of the output."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15


@device_function
def spread_seed(words: Any) -> Any:
    """From a seed's two uint32 to two that have nothing in common with its neighbours'."""
    first = _mix(words[0] + 0x1E3779B9)
    return _mix(words[1] ^ first), first


@device_function
def position_hash(seed: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    """For uint32 numbers, or on the CPU arrays of them. Only the last `_mix` is done for each element."""
    of_head = _mix(_mix(seed[0] + batch) + head)
    return _mix(_mix(of_head ^ _mix(query)) + _mix(_mix(key + seed[1]) + of_head))


def seed_words(seed: Any) -> np.ndarray:
    """On the host: an integer, or an array of one, folded into two rows of one uint32."""
    number, folded = int(np.asarray(seed).item()), 0
    for shift in range(0, max(number.bit_length(), 1), 64):
        folded ^= (number >> shift) % 2**64
    return np.array([[folded % 2**32], [folded >> 32]], np.uint32)


@device_function
def apply_dropout(values: RegisterArray, seen: Visibility, row: Any, col: Any) -> None:
    """Zero the dropped ones among a warp's values at (row, col), and scale the others up."""
    if seen.options.dropout:
        rules, (down, across) = seen.rules, ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
        seed = spread_seed(rules.seed)
        for i in static_range(values.shape[0]):
            for j in static_range(values.shape[1]):
                for n in static_range(4):
                    head, query, key = seen.place(
                        row + down + 16 * i + n // 2 * 8, col + across + 8 * j + n % 2
                    )
                    bits = position_hash(
                        seed, np.uint32(seen.batch), np.uint32(head), np.uint32(query), np.uint32(key)
                    )
                    values[i, j, n] = values[i, j, n] * rules.kept_scale if bits >= rules.threshold else 0
