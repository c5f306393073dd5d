"""gelu and silu in float32 with no branch, and two of the GPU's special functions each."""

import math
from typing import Any

from numba_kernels import ptx

_LOG2_E = math.log2(math.e)


def silu(x: Any) -> Any:
    small = ptx.exp2(-_LOG2_E * abs(x))  # never overflows
    return x * (small if x < 0 else 1) * ptx.reciprocal(1 + small)


def gelu(x: Any) -> Any:
    """The normal distribution's tail is exp(-x * x / 2) times a smooth function of t.

    The polynomial is a minimax fit to that, of relative error 2 ** -23 * (1 + x * x / 8).
    """
    t = ptx.reciprocal(1 + 0.40625 * abs(x))
    smooth = ((-0.03945845 * t + 0.19371645) * t - 0.34340566) * t + 0.20212762
    smooth = (((smooth * t + 0.015202383) * t + 0.14915049) * t + 0.16052574) * t + 0.16214138
    tail = smooth * t * ptx.exp2(x * x * (-0.5 * _LOG2_E))
    return x * (tail if x < 0 else 1 - tail)
