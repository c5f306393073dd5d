"""`nk.attention`: checks, and the choice of kernel."""

import math
import numbers
from typing import Any

import numpy as np

from .. import _dtypes
from .._runtime import Call, Result, Tensor, check_lengths, check_out, view
from . import cpu, plan
from .few_queries_kernel import attention_few_queries
from .mma_kernel import attention_mma
from .problem import problem_of
from .scalar_kernel import attention_scalar

_TYPES = (*_dtypes.HALVES, _dtypes.float32, _dtypes.float64)
_MAX_DIM = 256


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, without ever storing the scores.

    Parameters
    ----------
    q, k, v : arrays of float16, bfloat16, float32 or float64
        Shapes (batch, heads, Lq, D), (batch, kv_heads, Lk, D) and (batch, kv_heads, Lk, Dv); leading axes
        may be left out. Query head `h` reads head `h // (heads // kv_heads)`. D and Dv are at most 256.
    causal : False, True or "top_left"
        True lets query i see the keys `j <= i + Lk - Lq`; "top_left" lets it see `j <= i`, as PyTorch does.
        A query that sees no key gives 0.
    scale : float, optional
        `D ** -0.5` by default.
    return_lse : bool
        Also return the natural log of each row's sum, (batch, heads, Lq): float32, or float64 for float64
        input, and -inf for a query that sees no key.
    out : array, optional
        Written in place and returned.
    stream : optional
        By default, the current stream of the arrays' library.
    """
    inputs, target = [view("q", q), view("k", k), view("v", v)], None if out is None else view("out", out)
    dtype = _check_types(target, *inputs)
    shape = _check_shapes(*(tensor.shape for tensor in inputs))
    if target:
        check_out(target, shape)
    shift = _shift(causal, shape[-2], inputs[1].shape[-2])
    scale = _check_scale(scale, inputs[0].shape[-1])
    with Call(stream, *inputs, target) as call:
        results = [Result(call, shape, target.dtype if target else dtype, out, target)]
        if return_lse:
            results.append(Result(call, shape[:-1], _dtypes.widened(dtype)))
        if math.prod(shape[:-1]):

            def work(lse: Any, *tensors: Any) -> None:
                q, k, v, into = map(_with_four_axes, tensors)
                (cpu.attention if call.backend == "cpu" else _launch)(
                    call, dtype, q, k, v, into, lse, scale, shift
                )

            tensors = results[1].tensor if return_lse else None, *map(call.input, inputs), results[0].tensor
            call.repeatable(("attention", scale, shift), work, *tensors)
        delivered = tuple(result.deliver() for result in results)
    return delivered if return_lse else delivered[0]


def _check_types(out: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> np.dtype:
    for name, tensor in {"q": q, "k": k, "v": v, "out": out}.items():
        if tensor and tensor.dtype not in _TYPES:
            raise TypeError(f"{name} is {tensor.dtype}; expected float16, bfloat16, float32 or float64")
    return _dtypes.promote(q.dtype, _dtypes.promote(k.dtype, v.dtype))


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> tuple[int, ...]:
    def refuse(expected: str) -> ValueError:
        return ValueError(f"q has shape {q}, k {k} and v {v}; expected {expected}")

    check_lengths(q=q, k=k, v=v)
    if not 2 <= len(q) == len(k) == len(v) <= 4:
        raise refuse("each to be (batch, heads, length, dim), with the same leading axes left out")
    if k[:-1] != v[:-1]:
        raise refuse("k and v to differ only in the last axis")
    if q[-1] != k[-1]:
        raise refuse("q and k to have the same last axis")
    if q[:-3] != k[:-3]:
        raise refuse("the same batch size")
    if len(q) > 2 and (q[-3] % k[-3] if k[-3] else q[-3]):
        raise refuse("q's heads to be a multiple of k's")
    if max(q[-1], v[-1]) > _MAX_DIM:
        raise refuse(f"last axes of at most {_MAX_DIM}")
    return (*q[:-1], v[-1])


def _shift(causal: Any, queries: int, keys: int) -> int:
    """Query i sees the keys j <= i + shift."""
    if isinstance(causal, bool | np.bool_):
        return keys - queries if causal else keys
    if isinstance(causal, str) and causal == "top_left":
        return 0
    raise ValueError(f"causal is {causal!r}; expected False, True or 'top_left'")


def _check_scale(scale: Any, dim: int) -> float:
    if scale is None:
        return max(dim, 1) ** -0.5
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale is {scale!r}; expected a real number")
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale!r}; expected a finite number")
    return float(scale)


def _with_four_axes(tensor: Tensor) -> Tensor:
    return tensor.broadcast_to((1,) * (4 - tensor.ndim) + tensor.shape)


def _launch(
    call: Call,
    dtype: np.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Any,
    scale: float,
    shift: int,
) -> None:
    batch, heads, queries, value_dim = out.shape
    tiling: Any
    if dtype == _dtypes.float16 or (dtype == _dtypes.bfloat16 and call.arch.number >= 80):
        q, k, v = (call.with_aligned_rows(tensor, dtype) for tensor in (q, k, v))
        tiling = plan.mma_tiling(dtype, batch * heads, queries, q.shape[-1], value_dim, call.arch)
        kernel = attention_few_queries if tiling.splits_keys else attention_mma
    else:
        tiling = plan.scalar_tiling(_dtypes.widened(dtype), value_dim)
        kernel = attention_scalar
    problem = problem_of(q, k, v, out, lse, _dtypes.widened(dtype), scale, shift)
    blocks = batch * heads * -(-queries // tiling.queries) * tiling.slices
    call.launch(kernel, (tiling, problem), blocks, tiling.threads, tiling.shared_bytes)
