"""The registered operators behind all the forms of attention."""

from typing import Any

import torch
from torch import Tensor

from .._attention.api import backward_in_order, forward_in_order
from .._runtime import handles
from . import attention_rules
from .attention_rules import ARRAYS
from .layouts import fake_like, order_of, restored
from .operands import refuse_tangents
from .operators import register

_BIAS, _SINKS, _Q_OFFSETS = map(ARRAYS.index, ("bias", "sinks", "q_offsets"))
_SETTINGS = (
    "Tensor[] bias_args, Tensor[] mask_args, SymInt bias_id, SymInt mask_id, str causal, float? scale, "
    "SymInt? left, SymInt? right, float? softcap, float dropout, str precision"
)
_INPUTS = ", ".join(
    [f"Tensor{'?' * (len(name) > 1)} {name}" for name in ARRAYS]
    + [_SETTINGS, "str form, bool? deterministic"]
)


def _keywords(inputs: tuple[Any, ...]) -> dict[str, Any]:
    """From an operator's arguments to those of the plain call."""
    keywords = {name: array for name, array in zip(ARRAYS, inputs, strict=False) if array is not None}
    bias_args, mask_args, bias_id, mask_id, causal, scale, left, right, softcap, dropout, precision = inputs[
        len(ARRAYS) : -2
    ]
    for name, number, args in (("bias", bias_id, bias_args), ("mask", mask_id, mask_args)):
        if number:
            keywords[name] = handles.object_of(number, name)
        if args:
            keywords[f"{name}_args"] = tuple(arg if arg.ndim or arg.is_cuda else arg.item() for arg in args)
    keywords["causal"] = causal if causal == "top_left" else bool(causal)
    keywords.update(scale=scale, window=(left, right), softcap=softcap, dropout=dropout, precision=precision)
    return keywords


def _attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    order = order_of(inputs[0])
    out, lse = forward_in_order(inputs[-2], order, **_keywords(inputs), return_lse=True)
    return restored(out, order).detach() if order else out, lse  # autograd forbids writing to a view


def _fake_attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v = inputs[:3]
    dtype = torch.promote_types(q.dtype, torch.promote_types(k.dtype, v.dtype))
    rows = q.shape[:-1] if inputs[_Q_OFFSETS] is None else q.shape[1::-1]
    lse = q.new_empty(rows, dtype=torch.promote_types(dtype, torch.float32))
    return fake_like(q, (*q.shape[:-1], v.shape[-1]), dtype), lse


def _differentiate(
    dout: Tensor, dlse: Any, out: Tensor, lse: Tensor, wants_dbias: bool, wants_dsinks: bool, *inputs: Any
) -> list[Tensor]:
    orders = order_of(inputs[0]), order_of(inputs[1]), order_of(inputs[2])
    gradients = backward_in_order(
        inputs[-2], orders, dout=dout, out=out, lse=lse, dlse=dlse, return_dbias=wants_dbias,
        return_dsinks=wants_dsinks, deterministic=torch.are_deterministic_algorithms_enabled() or inputs[-1],
        **_keywords(inputs),
    )  # fmt: skip
    others = zip(gradients[3:], _others(wants_dbias, wants_dsinks, inputs), strict=True)
    return [*map(restored, gradients, orders), *(gradient.to(operand.device) for gradient, operand in others)]


def _others(wants_dbias: bool, wants_dsinks: bool, inputs: tuple[Any, ...]) -> list[Tensor]:
    return [inputs[_BIAS]] * wants_dbias + [inputs[_SINKS]] * wants_dsinks


def _fake_gradients(
    dout: Tensor, dlse: Any, out: Tensor, lse: Tensor, wants_dbias: bool, wants_dsinks: bool, *inputs: Any
) -> list[Tensor]:
    others = [operand.new_empty(operand.shape) for operand in _others(wants_dbias, wants_dsinks, inputs)]
    return [fake_like(operand, operand.shape, operand.dtype) for operand in inputs[:3]] + others


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    count = len(ARRAYS)
    arrays, (bias_args, mask_args, *ctx.options) = inputs[:count], inputs[count:]
    ctx.save_for_backward(*output, *arrays, *bias_args, *mask_args)
    ctx.split = len(bias_args)
    ctx.functions = [handles.objects.get(n) for n in ctx.options[:2] if type(n) is int]  # keeps them alive
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    if ctx.options[-2] == "paged":
        raise NotImplementedError("attention_paged has no backward pass")
    if ctx.needs_input_grad[ARRAYS.index("alibi_slopes")]:  # which only `vmap` lets get so far
        raise ValueError("alibi_slopes requires a gradient; expected none")
    refuse_tangents(dout=dout, dlse=dlse)
    out, lse, *saved = ctx.saved_tensors
    arrays, args = saved[: len(ARRAYS)], saved[len(ARRAYS) :]
    lists, wanted = (args[: ctx.split], args[ctx.split :]), ctx.needs_input_grad[_BIAS : _SINKS + 1]
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, *others = _gradients(dout, dlse, out, lse, *wanted, *arrays, *lists, *ctx.options)
    found = dq, dk, dv, others[0] if wanted[0] else None, others[-1] if wanted[1] else None
    unused = [None] * (len(ARRAYS) - len(found))
    return *found, *unused, *([None] * len(each) for each in lists), *[None] * len(ctx.options)


def _batched_gradients(size: int, mapped: Any, inputs: Any) -> Any:
    if inputs[4] or inputs[5]:  # each member needs a dbias and dsinks of its own
        return None

    def call(*folded: Any) -> Any:
        return _gradients(*folded[:4], False, False, *folded[4:])

    results = tuple(zip(inputs, mapped, (4, 3, 4, 3), strict=False))
    return attention_rules.in_one_batch(call, size, mapped[6:], inputs[6:], results)


attend: Any = register(
    "attend",
    f"({_INPUTS}) -> (Tensor, Tensor)",
    _attend,
    _fake_attend,
    _remember,
    _backward,
    flops=lambda *inputs: attention_rules.flops(inputs, 1, 1),
    batched=lambda *arguments: attention_rules.in_one_batch(attend, *arguments),
    axes=attention_rules.axes,
)
_gradients: Any = register(
    "attend_backward",
    f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, bool wants_dbias, bool wants_dsinks, {_INPUTS}) "
    "-> Tensor[]",
    _differentiate,
    _fake_gradients,
    flops=lambda *inputs: attention_rules.flops(inputs[6:], 3, 2),
    batched=_batched_gradients,
)


def _as_first_released(*inputs: Any) -> tuple[Tensor, Tensor]:
    """Programs that were exported with `numba_kernels::attention` still name it."""
    q, k, v, bias, mask, slopes, q_lengths, kv_lengths, seed, *settings = inputs
    arrays = q, k, v, bias, None, mask, slopes, seed, q_lengths, kv_lengths, None, None, None
    out, lse = torch.ops.numba_kernels.attend(*arrays, *settings, "dense", None)
    return out.contiguous(), lse


torch.library.define(
    "numba_kernels::attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? q_lengths, "
    f"Tensor? kv_lengths, Tensor? seed, {_SETTINGS}) -> (Tensor, Tensor)",
)
torch.library.impl("numba_kernels::attention", "CompositeImplicitAutograd", _as_first_released)
