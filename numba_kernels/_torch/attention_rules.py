"""How attention's operators are counted, mapped and sharded. Each takes the inputs of `attend`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .sharding import Axes
from .transforms import in_front, with_axes

PLACES = "q_lengths", "kv_lengths", "q_offsets", "kv_offsets", "page_table"
ARRAYS = "q", "k", "v", "bias", "sinks", "mask", "alibi_slopes", "seed", *PLACES
_DENSE = "bh..", "bh..", "bh..", "bh..", "h", "bh..", "bh", "", "b", "b"


def _has_functions(inputs: Any) -> bool:
    """A function sees the numbers of the sequence and the head, so these must stay as they are."""
    return any(bool(each) for each in inputs[len(ARRAYS) : len(ARRAYS) + 4])


def flops(inputs: Any, products_with_k: int, products_with_v: int) -> int:
    """As PyTorch counts its own attention: masks save nothing, and each sequence has its own length."""
    named, form = dict(zip(ARRAYS, inputs, strict=False)), inputs[-2]
    q, k, v = inputs[:3]
    if form == "dense":
        scores = math.prod(q.shape[:-1]) * k.shape[-2]
    elif is_fake(q) or q.is_meta:  # then the lengths are unknown, and this is the most that they allow
        keys = k.shape[0] if form == "varlen" else named["page_table"].shape[1] * k.shape[1]
        scores = math.prod(q.shape[:-1]) * keys
    else:
        keys = (named["kv_offsets"].diff() if form == "varlen" else named["kv_lengths"]).cpu().long()
        queries = q.shape[2] if named["q_offsets"] is None else named["q_offsets"].diff().cpu()
        scores = q.shape[1] * int((queries * keys).sum())
    return int(2 * scores * (products_with_k * q.shape[-1] + products_with_v * v.shape[-1]))


def axes(*inputs: Any) -> Axes:
    if _has_functions(inputs):
        return Axes()
    seed = ARRAYS.index("seed")
    if inputs[-2] == "dense":
        return Axes(_DENSE, ("bh..", "bh."), seed)
    is_packed = inputs[ARRAYS.index("q_offsets")] is not None
    q, lse = (".h.", "h.") if is_packed else ("h..", "h.")
    return Axes((q, "h.", "h.", "h..", "h", "h..", "h"), (q, lse), seed)


def in_one_batch(
    call: Callable[..., Any],
    size: int,
    mapped: Any,
    inputs: Any,
    results: tuple[tuple[Any, Any, int], ...] = (),
) -> Any:
    """`vmap` as one call on a longer batch, or None if that would not be the same.

    `results` are further arguments for `call`, each with its mapped axis and the number of axes in full.
    """
    named = dict(zip(ARRAYS, zip(inputs, mapped, strict=False), strict=False))
    if inputs[-2] != "dense" or _has_functions(inputs) or named["seed"][0] is not None:
        return None
    q, k, v = (in_front(*named[name]) for name in "qkv")
    if named["sinks"][1] is not None or not 3 <= q.ndim == k.ndim == v.ndim <= 5:
        return None
    ranks = {"alibi_slopes": 2, "q_lengths": 1, "kv_lengths": 1} | dict.fromkeys(("bias", "mask"), 4)
    batch = q.shape[1] if q.ndim == 5 else 1

    def folded(tensor: Tensor | None, axis: int | None, rank: int, broadcasts: bool = False) -> Tensor | None:
        if tensor is None:
            return None
        whole = with_axes(in_front(tensor, axis), rank)
        if broadcasts and axis is None and whole.shape[1] == 1:
            return whole[0, 0]
        return whole.expand(size, batch if broadcasts else -1, *whole.shape[2:]).flatten(0, 1)

    arrays = [
        tensor if name == "sinks" else folded(tensor, axis, ranks.get(name, 4), ranks.get(name, 1) > 1)
        for name, (tensor, axis) in named.items()
    ]
    found = call(*(folded(*each) for each in results), *arrays, *inputs[len(ARRAYS) :])
    return [torch.unflatten(each, 0, (size, batch))[(slice(None), *[0] * (5 - q.ndim))] for each in found]
