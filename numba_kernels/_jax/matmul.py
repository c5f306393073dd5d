"""The dense product."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _gemm
from .._gemm.api import checked
from .._gemm.epilogues import SLOPES
from .callbacks import Arrays, Options, call_back, mappable
from .operands import (
    as_arrays,
    as_options,
    gradient_for,
    or_zeros,
    refuse_in_place,
    result_of,
    stand_ins,
    taken_apart,
    with_axes,
)


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: None = None,
    bias: Any = None,
    epilogue: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: None = None,
) -> Any:
    """`nk.matmul`, with gradients for `a`, `b` and `bias` unless it has scales or an epilogue of yours."""
    refuse_in_place(out, stream, beta)
    scale_a, scale_b = (np.float32(x) if isinstance(x, int | float) else x for x in (scale_a, scale_b))
    arrays = as_arrays(a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    options = as_options(alpha=alpha, epilogue=epilogue, out_dtype=out_dtype, precision=precision)
    shape, (a, b) = _result(arrays, options).shape, (arrays["a"], arrays["b"])
    gained = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    arrays |= {"a": jnp.atleast_2d(a), "b": b[:, None] if b.ndim == 1 else b}
    if bias is not None:
        arrays["bias"] = jnp.expand_dims(with_axes(arrays["bias"][None], len(shape))[0], gained)
    return _product(arrays, options, "").reshape(shape)


def _result(arrays: Arrays, options: Options, turned: str = "") -> Any:
    given = {name: x.mT if name in tuple(turned) else x for name, x in stand_ins(arrays).items()}
    found = checked(**given, **dict(options))
    return result_of(found.shape, found.product.result, arrays["a"])


def _run(a: Any, b: Any, turned: str, **others: Any) -> None:
    _gemm.matmul(a.transposed() if "a" in turned else a, b.transposed() if "b" in turned else b, **others)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _product(arrays: Arrays, options: Options, turned: str) -> Any:
    """For matrices. `turned` names the factor to transpose, which XLA would copy."""

    def call(arrays: Arrays) -> Any:
        results = {"out": _result(arrays, options, turned)}
        return call_back(_run, arrays, results, (*options, ("turned", turned)))["out"]

    def together(size: int, stacked: Arrays) -> Any:
        if "scale_a" in stacked or "scale_b" in stacked or size not in (len(stacked["a"]), len(stacked["b"])):
            return None
        rank = max(stacked["a"].ndim, stacked["b"].ndim) - 1
        return _product({name: with_axes(x, rank) for name, x in stacked.items()}, options, turned)

    return mappable(call, together, arrays)


def _forward(primals: Arrays, options: Options, turned: str) -> Any:
    arrays, wanted = taken_apart(primals, () if {"scale_a", "scale_b"} & set(primals) else ("a", "b", "bias"))
    if callable(dict(options)["epilogue"]):
        raise ValueError(
            "the epilogue's slope is not known; expected 'relu', 'gelu' or 'silu', and for a second "
            "derivative none"
        )
    return _product(arrays, options, turned), (arrays, wanted)


def _backward(options: Options, turned: str, saved: Any, grad: Any) -> tuple[Arrays]:
    (arrays, wanted), named, grad = saved, dict(options), or_zeros(grad)
    if named["epilogue"]:
        slopes = tuple((named | {"epilogue": SLOPES[named["epilogue"]]}).items())
        grad = grad * _product(arrays, slopes, turned)
    plain = tuple((named | {"epilogue": None, "out_dtype": None}).items())
    a, b, found = arrays["a"], arrays["b"], dict.fromkeys(arrays)
    if "bias" in wanted:
        found["bias"] = gradient_for(arrays["bias"], grad)
    if (
        "a" not in turned and b.ndim == 2
    ):  # a shared weight: its sum over the batch becomes part of the product
        a, grad = jax.lax.collapse(a, 0, a.ndim - 1), jax.lax.collapse(grad, 0, grad.ndim - 1)
    # Each factor's gradient as a product: its two factors, and those to transpose.
    for_a = {"": (grad, b, "b"), "a": (b, grad, "b"), "b": (grad, b, "")}
    for_b = {"": (a, grad, "a"), "a": (a, grad, ""), "b": (grad, a, "a")}
    for name, factor, (left, right, turn) in ("a", a, for_a[turned]), ("b", b, for_b[turned]):
        if name in wanted:
            gradient = _product({"a": left, "b": right}, plain, turn)
            found[name] = gradient_for(factor, gradient).reshape(arrays[name].shape)
    return (found,)


_product.defvjp(_forward, _backward, symbolic_zeros=True)
