"""Attention: dense, packed and paged."""

import numbers
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._attention.api import forward_in_order
from .._attention.mask_plan import MaskPlan
from .._compiler import foreign_function
from .._runtime import handles
from .attention_operator import attend
from .attention_rules import PLACES
from .layouts import order_of, restored
from .operands import checked_operands, refuse_derivatives, refuse_tangents
from .operators import needs_only_values

_compiled_in: list[Any] = []  # functions that compiled code may ask for at any time
_NO_ARGS, _PLAIN_SCALES, _PLAIN_WINDOWS = (), (float, NoneType), (tuple, NoneType)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
) -> Any:
    """`nk.attention`, with gradients for `q`, `k`, `v`, `sinks` and a `bias` tensor, through both results.

    The result lies in memory as `q` does, and dq, dk and dv as their inputs do. With no `seed`, dropout draws
    one from PyTorch's generator for the tensors' device. `deterministic` is `nk.attention_backward`'s, and
    counts as True under `torch.use_deterministic_algorithms(True)`.
    """
    places = (
        {} if q_lengths is None and kv_lengths is None else {"q_lengths": q_lengths, "kv_lengths": kv_lengths}
    )
    return _call(
        "dense", q, k, v, places, causal, scale, window, softcap, alibi_slopes, sinks, mask, bias, mask_args,
        bias_args, dropout, seed, return_lse, precision, deterministic,
    )  # fmt: skip


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Any,
    kv_offsets: Any,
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
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
    deterministic: bool | None = None,
) -> Any:
    """`attention` for packed sequences, as `nk.attention_varlen` takes them: (tokens, heads, dim)."""
    places = {"q_offsets": q_offsets, "kv_offsets": kv_offsets}
    return _call(
        "varlen", q, k, v, places, causal, scale, window, softcap, alibi_slopes, sinks, mask, bias, mask_args,
        bias_args, dropout, seed, return_lse, precision, deterministic,
    )  # fmt: skip


def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Any,
    kv_lengths: Any,
    *,
    q_offsets: Any = None,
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
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
) -> Any:
    """`nk.attention_paged`, for `torch.compile` and autocast. It has no gradients."""
    if torch.is_grad_enabled():
        for name, x in ("q", q), ("k_pages", k_pages), ("v_pages", v_pages), ("bias", bias), ("sinks", sinks):
            if isinstance(x, Tensor) and x.requires_grad:
                raise ValueError(
                    f"{name} requires a gradient, but attention_paged has no backward pass; "
                    "call it under torch.no_grad(), or train with attention_varlen"
                )
    places = {
        "page_table": page_table,
        "kv_lengths": kv_lengths,
        "q_offsets": q_offsets,
        "q_lengths": q_lengths,
    }
    return _call(
        "paged", q, k_pages, v_pages, places, causal, scale, window, softcap, alibi_slopes, sinks, mask, bias,
        mask_args, bias_args, dropout, seed, return_lse, precision, None,
    )  # fmt: skip


def _call(
    form: str, q: Any, k: Any, v: Any, places: dict[str, Any], causal: Any, scale: Any, window: Any,
    softcap: Any, slopes: Any, sinks: Any, mask: Any, bias: Any, mask_args: Any, bias_args: Any, dropout: Any,
    seed: Any, return_lse: bool, precision: str, deterministic: bool | None,
) -> Any:  # fmt: skip
    """`places` has the lengths, offsets and pages, by name."""
    if (
        needs_only_values(q, k, v, mask, bias, sinks, slopes, *places.values())
        and q is not None
        and mask_args is bias_args is _NO_ARGS
        and type(scale) in _PLAIN_SCALES
        and type(softcap) in _PLAIN_SCALES
        and type(window) in _PLAIN_WINDOWS
        and type(dropout) is float
        and not dropout
    ):
        # Each keyword costs the host time, so the rare ones go only where one is given.
        if not (mask is bias is sinks is slopes is window is softcap is None and precision == "ieee"):
            places.update(mask=mask, bias=bias, sinks=sinks, alibi_slopes=slopes)
            places.update(window=window, softcap=softcap, precision=precision)
        order = order_of(q)
        found = forward_in_order(form, order, q, k, v, causal, scale, return_lse, **places)
        if not order:
            return found
        return (restored(found[0], order), found[1]) if return_lse else restored(found, order)

    q, k, v = (
        checked_operands(q=q, k_pages=k, v_pages=v) if form == "paged" else checked_operands(q=q, k=k, v=v)
    )
    if not isinstance(causal, bool) and causal != "top_left":
        raise ValueError(f"causal is {causal!r}; expected False, True or 'top_left'")
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None")
    refuse_derivatives(scale=scale, softcap=softcap, dropout=dropout)
    refuse_tangents(q=q, k=k, v=v, bias=bias, sinks=sinks)
    # `bias` and `mask` keep their values, since a handle does not keep a function alive.
    added, bias_id, biased_by = _source("bias", bias, bias_args)
    keeps, mask_id, masked_by = _source("mask", mask, mask_args)
    sinks = sinks if isinstance(sinks, Tensor) else _constant("sinks", sinks)
    arrays = (
        q,
        k,
        v,
        added,
        sinks,
        keeps,
        _constant("alibi_slopes", slopes),
        _seed(seed, q) if dropout else None,
    )
    where = [_constant(name, places.get(name)) for name in PLACES]
    band = causal if isinstance(causal, str) else "bottom_right" if causal else ""
    options = band, scale, *(window or (None, None)), softcap, dropout, precision, form
    repeats = None if deterministic is None else bool(deterministic)
    out, lse = attend(*arrays, *where, biased_by, masked_by, bias_id, mask_id, *options, repeats)
    return (out, lse) if return_lse else out


def _constant(name: str, value: Any) -> Tensor | None:
    if value is None:
        return None
    refuse_derivatives(**{name: value})
    if isinstance(value, Tensor):
        return value
    has_floats = any(isinstance(x, float) for x in (value if isinstance(value, (tuple, list)) else [value]))
    return torch.tensor(value, dtype=torch.float64 if has_floats else None, device="cpu")


def _source(name: str, given: Any, args: Any) -> tuple[Tensor | None, int, list[Any]]:
    """A mask or a bias: its tensor, or its function's handle and arguments."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{name}_args is a {type(args).__name__}; expected a tuple")
    tensors = [_constant(f"{name}_args[{n}]", arg) for n, arg in enumerate(args)]
    if isinstance(given, Tensor):
        return given, 0, tensors
    if isinstance(given, MaskPlan):
        return None, given._numba_kernels_handle, tensors
    if callable(given):
        # torch.compile takes closures of one function for the same, unless it reads an attribute of theirs.
        handle = _handle_of(given, torch.compiler.is_compiling())
        return None, getattr(given, "_numba_kernels_handle", handle), tensors
    return _constant(name, given), 0, tensors


@torch.compiler.assume_constant_result
def _handle_of(function: Any, is_compiled_in: bool) -> int:
    if foreign_function(function) is None:
        raise TypeError(f"a mask or bias is {function!r}; expected a tensor or a plain Python function")
    if handles.objects.get(getattr(function, "_numba_kernels_handle", 0)) is not function:
        function._numba_kernels_handle = handles.new_handle(function)
    if is_compiled_in:
        _compiled_in.append(function)
    return int(function._numba_kernels_handle)


def _seed(seed: Any, like: Tensor) -> Tensor | None:
    if seed is None:
        return torch.randint(2**62, (), device=like.device)
    if not isinstance(seed, numbers.Integral):
        return _constant("seed", seed)
    if not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed is {seed}; expected 0 to 2 ** 63 - 1")
    return torch.full((), int(seed), dtype=torch.int64, device=like.device)
