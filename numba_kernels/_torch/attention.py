"""Attention."""

import numbers
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention.mask_plan import MaskPlan
from .._compiler import foreign_function
from .._runtime import handles
from .operands import checked_operands, refuse_derivatives, refuse_tangents
from .operators import needs_only_values, register

_compiled_in: list[Any] = []  # functions that compiled code may ask for at any time
_OPTIONS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? q_lengths, "
    "Tensor? kv_lengths, Tensor? seed, Tensor[] bias_args, Tensor[] mask_args, SymInt bias_id, "
    "SymInt mask_id, str causal, float? scale, SymInt? left, SymInt? right, float? softcap, float dropout, "
    "str precision"
)
_NO_ARGS = ()
_ARRAYS = "q", "k", "v", "bias", "mask", "alibi_slopes", "q_lengths", "kv_lengths", "seed"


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
) -> Any:
    """`nk.attention`, with gradients for `q`, `k`, `v` and a `bias` tensor, through both results.

    With no `seed`, dropout draws one from PyTorch's generator for the tensors' device.
    """
    if needs_only_values(q, k, v, mask, bias):
        has_no_arrays = alibi_slopes is q_lengths is kv_lengths is None and mask_args is bias_args is _NO_ARGS
        only_scales = (
            window is softcap is None and type(scale) in (float, NoneType) and type(dropout) is float
        )
        if has_no_arrays and only_scales and not dropout:
            return _attention.attention(
                q, k, v, causal=causal, scale=scale, mask=mask, bias=bias, return_lse=return_lse,
                precision=precision,
            )  # fmt: skip
    q, k, v = checked_operands(q=q, k=k, v=v)
    if not isinstance(causal, bool) and causal != "top_left":
        raise ValueError(f"causal is {causal!r}; expected False, True or 'top_left'")
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None")
    refuse_derivatives(scale=scale, softcap=softcap, dropout=dropout)
    refuse_tangents(bias=bias)
    # `bias` and `mask` keep their values, since a handle does not keep a function alive.
    added, bias_id, biased_by = _source("bias", bias, bias_args)
    keeps, mask_id, masked_by = _source("mask", mask, mask_args)
    slopes = _constant("alibi_slopes", alibi_slopes)
    lengths = _constant("q_lengths", q_lengths), _constant("kv_lengths", kv_lengths)
    arrays = q, k, v, added, keeps, slopes, *lengths, _seed(seed, q) if dropout else None
    band = causal if isinstance(causal, str) else "bottom_right" if causal else ""
    options = band, scale, *(window or (None, None)), softcap, dropout, precision
    out, lse = _forward(*arrays, biased_by, masked_by, bias_id, mask_id, *options)
    return (out, lse) if return_lse else out


def _constant(name: str, value: Any) -> Tensor | None:
    refuse_derivatives(**{name: value})
    if value is None or isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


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


def _keywords(inputs: tuple[Any, ...]) -> dict[str, Any]:
    """From an operator's arguments to those of `nk.attention`."""
    (
        *arrays,
        bias_args,
        mask_args,
        bias_id,
        mask_id,
        causal,
        scale,
        left,
        right,
        softcap,
        dropout,
        precision,
    ) = inputs
    keywords = {name: array for name, array in zip(_ARRAYS, arrays, strict=True) if array is not None}
    for name, number, args in (("bias", bias_id, bias_args), ("mask", mask_id, mask_args)):
        if number:
            keywords[name] = handles.object_of(number, name)
        if args:
            keywords[f"{name}_args"] = tuple(arg if arg.ndim or arg.is_cuda else arg.item() for arg in args)
    keywords["causal"] = causal if causal == "top_left" else bool(causal)
    keywords |= {"scale": scale, "window": (left, right), "softcap": softcap}
    return keywords | {"dropout": dropout, "precision": precision}


def _attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _attention.attention(**_keywords(inputs), return_lse=True)


def _fake_attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, torch.promote_types(k.dtype, v.dtype))
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(dtype, torch.float32))


def _differentiate(
    dout: Tensor, dlse: Any, out: Tensor, lse: Tensor, wants_dbias: bool, *inputs: Any
) -> list[Tensor]:
    gradients = _attention.attention_backward(
        dout, out=out, lse=lse, dlse=dlse, return_dbias=wants_dbias,
        deterministic=torch.are_deterministic_algorithms_enabled(), **_keywords(inputs),
    )  # fmt: skip
    return [gradient.to(operand.device) for gradient, operand in zip(gradients, inputs, strict=False)]


def _fake_gradients(
    dout: Tensor, dlse: Any, out: Tensor, lse: Tensor, wants_dbias: bool, *inputs: Any
) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in inputs[: 3 + wants_dbias]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    count = len(_ARRAYS)
    arrays, (bias_args, mask_args, *ctx.options) = inputs[:count], inputs[count:]
    ctx.save_for_backward(*output, *arrays, *bias_args, *mask_args)
    ctx.split = len(bias_args)
    ctx.functions = [handles.objects.get(n) for n in ctx.options[:2] if type(n) is int]  # keeps them alive
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    refuse_tangents(dout=dout, dlse=dlse)
    out, lse, *saved = ctx.saved_tensors
    arrays, args = saved[: len(_ARRAYS)], saved[len(_ARRAYS) :]
    lists = args[: ctx.split], args[ctx.split :]
    dout = torch.zeros_like(out) if dout is None else dout
    found = _gradients(dout, dlse, out, lse, ctx.needs_input_grad[3], *arrays, *lists, *ctx.options)
    unused = [None] * (len(_ARRAYS) - len(found))
    return *found, *unused, *([None] * len(each) for each in lists), *[None] * len(ctx.options)


_forward = register(
    "attention", f"({_OPTIONS}) -> (Tensor, Tensor)", _attend, _fake_attend, _remember, _backward
)
_gradients = register(
    "attention_backward",
    f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, bool wants_dbias, {_OPTIONS}) -> Tensor[]",
    _differentiate,
    _fake_gradients,
)
