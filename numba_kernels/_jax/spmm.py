"""Blocked-ELL times dense. Each of the two products here has its gradients in the two."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._dtypes import FLOAT8
from .._runtime import check_product
from .._spmm import BlockedEll
from .._spmm.api import sampled_values
from .._spmm.pattern import Pattern
from .._spmm.product import multiply, result_shape
from .callbacks import Arrays, Options, call_back, mappable
from .operands import as_arrays, as_options, gradient_for, or_zeros, refuse_in_place, result_of, taken_apart


def _rebuilt(pattern: Pattern, leaves: Any) -> BlockedEll:
    """With no checks, since JAX puts all sorts of things in the place of the values."""
    matrix = BlockedEll.__new__(BlockedEll)
    matrix._pattern, (matrix._values,) = pattern, leaves
    return matrix


jax.tree_util.register_pytree_node(BlockedEll, lambda a: ((a._values,), a._pattern), _rebuilt)


def spmm(
    a: BlockedEll,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: None = None,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: None = None,
) -> Any:
    """`nk.spmm`, with gradients for `a` and `b`. A `BlockedEll` is a pytree whose one leaf is its values."""
    refuse_in_place(out, stream, beta)
    if not isinstance(a, BlockedEll):
        raise TypeError(f"a is a {type(a).__name__}; expected a BlockedEll (see BlockedEll.from_scipy)")
    if trans_b not in ("N", "T", "C"):
        raise ValueError(f"trans_b is {trans_b!r}; expected 'N', 'T' or 'C'")
    values, b = as_arrays(a=a.values, b=b).values()
    if b.dtype in FLOAT8:
        raise TypeError(f"b is {b.dtype}; expected a wider type, since spmm has no float8")
    shape, b = result_shape(a.shape, b.shape, trans_b), b.conj() if trans_b == "C" else b
    arrays = {"values": values.conj() if conj_a else values, "b": b if trans_b == "N" else b.T}
    arrays["b"] = b[:, None] if b.ndim == 1 else arrays["b"]
    options = as_options(alpha=alpha, out_dtype=out_dtype, precision=precision)
    return _product(arrays, a._pattern, False, options).reshape(shape)


def _result(shape: tuple[int, int], x: Any, y: Any, alpha: Any, out_dtype: Any, precision: str) -> Arrays:
    product = check_product(x.dtype, y.dtype, shape, alpha, 0, None, out_dtype, precision)
    return {"out": result_of(shape, product.result, x)}


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _product(arrays: Arrays, pattern: Pattern, transposed: bool, options: Options) -> Any:
    def call(arrays: Arrays) -> Any:
        shape = pattern.facts.shape[transposed], arrays["b"].shape[1]
        results = _result(shape, arrays["values"], arrays["b"], **dict(options))
        return call_back(
            multiply, arrays, results, (*options, ("pattern", pattern), ("transposed", transposed))
        )["out"]

    def together(size: int, stacked: Arrays) -> Any:
        """Where only `b` is mapped, its members are more columns."""
        if len(stacked["values"]) != 1:
            return None
        b = stacked["b"].swapaxes(0, 1)
        found = _product(
            {"values": stacked["values"][0], "b": jax.lax.collapse(b, 1)}, pattern, transposed, options
        )
        return found.reshape(len(found), *b.shape[1:]).swapaxes(0, 1)

    return mappable(call, together, arrays)


def _sample(pattern: Pattern, x: Any, y: Any, out: Any, precision: str, stream: Any) -> None:
    sampled_values(
        pattern.beside(out, stream), x, y, None, out.tensor.shape[1], None, precision, out=out, stream=stream
    )


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _sampled(arrays: Arrays, pattern: Pattern, precision: str) -> Any:
    """The values of x @ y.T at the pattern's blocks."""

    def call(arrays: Arrays) -> Any:
        rows, width = (pattern.facts.size * length for length in pattern.columns.shape)
        results = _result((rows, width), arrays["x"], arrays["y"], 1, None, "ieee")
        return call_back(_sample, arrays, results, (("pattern", pattern), ("precision", precision)))["out"]

    return mappable(call, lambda size, stacked: None, arrays)


def _forward(function: Any, primals: Arrays, *constants: Any) -> Any:
    arrays, wanted = taken_apart(primals, tuple(primals))
    return function(arrays, *constants), (arrays, wanted)


def _product_backward(pattern: Pattern, transposed: bool, options: Options, saved: Any, grad: Any) -> Any:
    (arrays, wanted), named, grad = saved, dict(options), or_zeros(grad)
    found = dict.fromkeys(arrays)
    if "values" in wanted:
        x, y = (arrays["b"], grad) if transposed else (grad, arrays["b"])
        found["values"] = gradient_for(
            arrays["values"],
            jnp.multiply(named["alpha"], _sampled({"x": x, "y": y}, pattern, named["precision"])),
        )
    if "b" in wanted:
        plain = tuple((named | {"out_dtype": None}).items())
        found["b"] = gradient_for(arrays["b"], _product(arrays | {"b": grad}, pattern, not transposed, plain))
    return (found,)


def _sampled_backward(pattern: Pattern, precision: str, saved: Any, grad: Any) -> Any:
    (arrays, wanted), plain = saved, as_options(alpha=1, out_dtype=None, precision=precision)
    found = dict.fromkeys(arrays)
    for name in wanted:
        factors = {"values": or_zeros(grad), "b": arrays["x" if name == "y" else "y"]}
        found[name] = gradient_for(arrays[name], _product(factors, pattern, name == "y", plain))
    return (found,)


_product.defvjp(partial(_forward, _product), _product_backward, symbolic_zeros=True)
_sampled.defvjp(partial(_forward, _sampled), _sampled_backward, symbolic_zeros=True)
