"""What happens to a score on its way to the softmax, and to a weight after it."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.kernels.mask import Mask
from numba_kernels.device import ACCUMULATOR, RegisterArray, convert, device_function, static_range

LOG2_E = math.log2(math.e)


@device_function
def prepare_scores(scores: RegisterArray, slopes: RegisterArray, mask: Mask, row: Any, col: Any) -> None:
    """Turn a warp's q @ k.T at (row, col) into masked scores. Times `to_base_2`, those are the exponents.

    With a softcap, `slopes` gets that function's derivative, unless it is empty.
    """
    features, args = mask.features, mask.args
    if features.modifies:
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        for i in static_range(scores.shape[0]):
            for j in static_range(scores.shape[1]):
                for n in static_range(4):
                    my_row, my_col = row + down + 16 * i + n // 2 * 8, col + across + 8 * j + n % 2
                    head, query, key = mask.place(my_row, my_col)
                    score = scores[i, j, n] * args.scale
                    if features.softcap:
                        capped = math.tanh(score * (1 / args.softcap))
                        score = args.softcap * capped
                        if slopes.size:
                            slopes[i, j, n] = 1 - capped * capped
                    if features.alibi:
                        slope = convert(args.slopes.pointer(mask.batch, head)[0], features.dtype)
                        score -= slope * convert(abs(query + mask.shift() - key), features.dtype)
                    if features.bias is not None:
                        score += features.bias(mask.batch, head, query, key, *args.bias_args)
                    scores[i, j, n] = score
    mask.apply(scores, row, col)


@device_function
def to_base_2(mask: Mask) -> Any:
    """The factor from a prepared score to an exponent of 2, which is the hardware's base."""
    if mask.features.modifies:
        return convert(LOG2_E, mask.features.dtype)
    return mask.args.scale * LOG2_E


@device_function
def _mix(bits: Any) -> Any:
    """A bijection on uint32 in which every bit of the input moves about half the bits of the output."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15


@device_function
def spread_seed(words: Any) -> Any:
    """Turn a seed's two uint32 into two that have nothing in common with its neighbours'."""
    first = _mix(words[0] + 0x1E3779B9)
    return _mix(words[1] ^ first), first


@device_function
def position_hash(seed: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    """The random bits of one weight. It takes uint32 numbers, or on the CPU arrays of them.

    Only the last `_mix` is done for each element.
    """
    of_head = _mix(_mix(seed[0] + batch) + head)
    return _mix(_mix(of_head ^ _mix(query)) + _mix(_mix(key + seed[1]) + of_head))


@device_function
def apply_dropout(values: RegisterArray, mask: Mask, row: Any, col: Any) -> None:
    """Zero the dropped ones among a warp's values at (row, col), and scale the others up."""
    if mask.features.dropout:
        args, (down, across) = mask.args, ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        seed = spread_seed(args.seed)
        for i in static_range(values.shape[0]):
            for j in static_range(values.shape[1]):
                for n in static_range(4):
                    my_row, my_col = row + down + 16 * i + n // 2 * 8, col + across + 8 * j + n % 2
                    head, query, key = mask.place(my_row, my_col)
                    bits = position_hash(
                        seed, np.uint32(mask.batch), np.uint32(head), np.uint32(query), np.uint32(key)
                    )
                    values[i, j, n] = values[i, j, n] * args.kept_scale if bits >= args.threshold else 0
