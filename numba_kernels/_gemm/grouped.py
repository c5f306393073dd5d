"""`nk.grouped_matmul`: its checks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._runtime import (
    Result,
    Tensor,
    check_lengths,
    check_offsets_on_host,
    check_values,
    open_call,
    prepared,
    view,
)
from . import cpu, launch
from .api import check_bias
from .epilogues import epilogue_of
from .operands import Gemm, Groups
from .scales import Scaling


@prepared
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    epilogue: str | Callable[[Any], Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """One product for each group, as in a mixture of experts. The host never waits for the groups' sizes.

    Parameters
    ----------
    a : array of shape (rows, k)
    b : array of shape (groups, k, n), or (k, n)
        In the first form, rows `offsets[g]:offsets[g + 1]` of `a` meet `b[g]`. The result is (rows, n), and 0
        outside the offsets. In the second the groups lie along k, and the result is (groups, rows, n): the
        gradient of the first form's weights.
    offsets : integer array of shape (groups + 1,)
        It never falls. Groups may be empty, or of any size. Bad offsets raise if they are on the host; if
        they are on the GPU, the whole result is NaN.
    bias : array of shape (groups, n), optional
    scale_a, scale_b : float32 arrays, optional
        As in `matmul`. `scale_b` may have the groups as its first axis.
    epilogue, out, out_dtype, precision, stream
        As in `matmul`.
    """
    left, right, starts = view("a", a), view("b", b), view("offsets", offsets)
    added, target = None if bias is None else view("bias", bias), None if out is None else view("out", out)
    shape, along_k = _result_shape(left, right, starts), right.ndim == 2
    (m, k), n, groups = left.shape, right.shape[-1], starts.shape[0] - 1
    scaling = Scaling(left, right.broadcast_to((groups, k, n)), scale_a, scale_b)
    if along_k and any(scaling.in_blocks):
        raise ValueError(
            "the groups lie along k, which blocks of scales do not follow; expected no such scales"
        )
    product = scaling.product(shape, 1, 0, target, out_dtype, precision)
    function = epilogue_of(epilogue, product.alpha.dtype)
    if added:
        check_bias(added, (groups, n), product.result)
    if starts.device is None:
        check_values(check_offsets_on_host, "offsets", starts, k if along_k else m)
    with open_call(stream, left, right, starts, target, added, *scaling.scales) as call:
        result, whole = Result(call, shape, product.result, out, target), (1, groups, m, n)
        if math.prod(shape):
            factors = (
                call.input(left).broadcast_to((1, groups, m, k)),
                call.input(right).broadcast_to((1, groups, k, n)),
            )
            added = added and call.input(added).broadcast_to((groups, n)).with_axis(1).broadcast_to(whole)
            tensors = *factors, result.tensor.broadcast_to(whole), added
            gemm = Gemm(product, function, *tensors, groups=Groups(call.input(starts), along_k))
            (cpu if call.backend == "cpu" else launch).grouped_matmul(call, scaling.applied(call, gemm))
        return result.deliver()


def _result_shape(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[int, ...]:
    if a.ndim != 2 or b.ndim not in (2, 3):
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; expected two axes in a, and two or three in b"
        )
    check_lengths(a=a.shape, b=b.shape, offsets=offsets.shape)
    if a.shape[1] != b.shape[-2]:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}; expected b to have {a.shape[1]} rows")
    if offsets.dtype not in (np.int32, np.int64):
        raise TypeError(f"offsets is {offsets.dtype}; expected int32 or int64")
    if offsets.ndim != 1 or offsets.shape[0] < 2 or (b.ndim == 3 and offsets.shape[0] != b.shape[0] + 1):
        expected = (
            f"({b.shape[0] + 1},)" if b.ndim == 3 and b.shape[0] else "(groups + 1,), for 1 group or more"
        )
        raise ValueError(
            f"offsets has shape {offsets.shape}; expected {expected}: each group's start, and the end"
        )
    return (a.shape[0], b.shape[2]) if b.ndim == 3 else (offsets.shape[0] - 1, a.shape[0], b.shape[1])
