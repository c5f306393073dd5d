"""Attention, forward and backward."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _dtypes
from .._attention.api import DEFAULTS, backward_in_order, forward_in_order
from .._attention.mask_plan import MaskPlan
from .._attention.request import Request
from .._runtime import Tensor
from .._runtime.libraries import Lent
from .callbacks import Arrays, Options, call_back, like, mappable
from .operands import as_arrays, as_options, or_zeros, refuse_in_place, stand_ins, taken_apart, with_axes

_DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"
_RANKS = {"lse": 3, "dlse": 3, "alibi_slopes": 2, "q_lengths": 1, "kv_lengths": 1}  # the others have 4 axes


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    q_lengths: Any = None,
    kv_lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
    deterministic: bool | None = None,
    out: None = None,
    stream: None = None,
) -> Any:
    """`nk.attention`, with gradients for `q`, `k`, `v`, `sinks` and a `bias` array, through both results.

    Dropout needs a `seed`: an integer, which may be traced, or a key from `jax.random.key`.
    `deterministic` is `nk.attention_backward`'s.
    """
    refuse_in_place(out, stream)
    options = as_options(causal=causal, scale=scale, window=window, softcap=softcap, dropout=dropout)
    options += as_options(precision=precision, deterministic=deterministic)
    arrays = as_arrays(q=q, k=k, v=v, alibi_slopes=alibi_slopes, sinks=sinks)
    arrays |= as_arrays(q_lengths=q_lengths, kv_lengths=kv_lengths)
    for name, given, args in ("mask", mask, mask_args), ("bias", bias, bias_args):
        if callable(given) or isinstance(given, MaskPlan):
            options += ((name, given),)
        else:
            arrays |= as_arrays(**{name: given})
        if not isinstance(args, tuple | list):
            raise TypeError(f"{name}_args is a {type(args).__name__}; expected a tuple")
        if args:
            arrays[f"{name}_args"] = tuple(
                as_arrays(**{f"{name}_args[{n}]": x for n, x in enumerate(args)}).values()
            )
    if dropout and seed is not None:
        arrays["seed"] = _two_words(seed)
    found = _attend(arrays, options)
    return (found["out"], found["lse"]) if return_lse else found["out"]


def _two_words(seed: Any) -> Any:
    """The halves of an int64, which JAX has only with `jax_enable_x64`."""
    if isinstance(seed, numbers.Integral):
        if not 0 <= int(seed) < 2**63:
            raise ValueError(f"seed is {seed}; expected 0 to 2 ** 63 - 1")
        return jnp.asarray(np.array([seed], np.int64).view(np.uint32))
    seed = jnp.asarray(seed)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.ndim:
        return jax.random.bits(seed, (2,), jnp.uint32) >> 1
    if seed.size != 1 or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise TypeError(
            f"seed is {seed.dtype} of shape {seed.shape}; expected one integer, or a jax.random.key"
        )
    whole = seed.reshape(1)
    return jnp.concat([whole, whole >> 32 if whole.itemsize == 8 else 0 * whole]).astype(jnp.uint32)


def _run(**given: Any) -> None:
    if "seed" in given:
        words = given["seed"].tensor
        given["seed"] = Lent(
            Tensor(words.address, (1,), None, _dtypes.int64, words.device, words.owner, True)
        )
    if "dout" in given:
        backward_in_order(
            "dense", (), return_dbias="dbias" in given, return_dsinks="dsinks" in given, **given
        )
    else:
        forward_in_order("dense", "", return_lse=True, **given)


def _in_one_batch(again: Callable[[Arrays], Arrays], options: Options, size: int, stacked: Arrays) -> Any:
    """The members as a longer batch, unless something would see the new numbers of the sequences."""
    if {"mask", "bias"} & set(dict(options)) or "seed" in stacked or len(stacked.get("sinks", [0])) != 1:
        return None
    q = stacked["q"]
    batch = q.shape[1] if q.ndim == 5 else 1

    def folded(name: str, x: Any) -> Any:
        whole = with_axes(x, _RANKS.get(name, 4))
        if name == "sinks" or (name in ("mask", "bias", "alibi_slopes") and whole.shape[:2] == (1, 1)):
            return x[0] if name == "sinks" else whole[0, 0]
        return jax.lax.collapse(jnp.broadcast_to(whole, (size, batch, *whole.shape[2:])), 0, 2)

    found = again({name: folded(name, x) for name, x in stacked.items()})
    return {name: x.reshape(size, *(batch, *x.shape[1:])[5 - q.ndim :]) for name, x in found.items()}


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend(arrays: Arrays, options: Options) -> Any:
    def call(arrays: Arrays) -> Arrays:
        seed = {"seed": 0} if "seed" in arrays else {}
        request = Request("dense", DEFAULTS | stand_ins(arrays) | dict(options) | seed)
        results = {
            "out": jax.ShapeDtypeStruct(request.out_shape, request.dtype),
            "lse": jax.ShapeDtypeStruct(request.lse_shape, _dtypes.widened(request.dtype)),
        }
        return call_back(_run, arrays, results, options)

    return mappable(call, partial(_in_one_batch, lambda folded: _attend(folded, options), options), arrays)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _gradients(arrays: Arrays, options: Options, names: tuple[str, ...]) -> Any:
    def call(arrays: Arrays) -> Arrays:
        return call_back(_run, arrays, {f"d{name}": like(arrays[name]) for name in names}, options)

    def together(size: int, stacked: Arrays) -> Any:
        if len(names) > 3:  # each member needs a dbias and dsinks of its own
            return None
        return _in_one_batch(lambda folded: _gradients(folded, options, names), options, size, stacked)

    return mappable(call, together, arrays)


@_gradients.defjvp
def _refuse_second_derivative(*arguments: Any) -> Any:
    raise NotImplementedError("attention has no second derivative")


def _forward(primals: Arrays, options: Options) -> Any:
    arrays, wanted = taken_apart(primals, _DIFFERENTIABLE)
    found = _attend(arrays, options)
    return found, (arrays, found, wanted)


def _backward(options: Options, saved: Any, grads: Arrays) -> tuple[Arrays]:
    arrays, found, wanted = saved
    given = arrays | found | {"dout": or_zeros(grads["out"])}
    if not isinstance(grads["lse"], jax.custom_derivatives.SymbolicZero):
        given["dlse"] = grads["lse"]
    gradients = _gradients(
        given, options, ("q", "k", "v", *(name for name in ("bias", "sinks") if name in wanted))
    )
    return ({name: gradients.get(f"d{name}") for name in arrays},)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
