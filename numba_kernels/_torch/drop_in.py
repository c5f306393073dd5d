"""Attention under PyTorch's own signature."""

import math
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention.request import MAX_DIM
from .attention import attention
from .matmul import matmul
from .operands import checked_operands, refuse_tangents
from .operators import needs_only_values


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, argument for argument.

    `attn_mask` and `is_causal` may be given together. Nested tensors are refused; see `nk.attention_varlen`.
    Dropout follows PyTorch's generator, but drops other weights than PyTorch would.
    """
    causal: bool | str = "top_left" if is_causal else False
    has_all = query is not None and key is not None and value is not None
    if has_all and needs_only_values(query, key, value, attn_mask):
        q_shape, v_shape = query.shape, value.shape
        if _needs_no_broadcasting(q_shape, key.shape, v_shape, enable_gqa):
            is_bare = attn_mask is None and type(dropout_p) is float and not dropout_p
            if is_bare and q_shape[3] <= MAX_DIM >= v_shape[3] and type(scale) in (float, NoneType):
                return _attention.attention(query, key, value, causal=causal, scale=scale)
            return of_any_width(query, key, value, *mask_and_bias(attn_mask), causal, scale, dropout_p)
    operands = checked_operands(query=query, key=key, value=value)
    refuse_tangents(query=query, key=key, value=value)
    if min(operand.ndim for operand in operands) < 2:
        raise _refuse(operands, "each to have a length and a last axis")
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask is a {type(attn_mask).__name__}; expected a tensor")
    if type(attn_mask).__name__ == "CausalBias":  # of torch.nn.attention.bias, which holds no elements
        causal = "top_left" if is_causal or attn_mask.variant.name == "UPPER_LEFT" else True  # type: ignore[union-attr]
        attn_mask = None

    axes = max(operand.ndim for operand in operands)
    q, k, v = (operand[(None,) * (max(axes, 4) - operand.ndim)] for operand in operands)
    sizes = list(zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True))
    *batch, heads = (_broadcast(each) for each in sizes)
    heads = q.shape[-3] if enable_gqa else heads
    fits = all(n == 1 or n == m for each, m in zip(sizes, batch, strict=False) for n in each)
    if not fits or not all(n == 1 or n == heads or (enable_gqa and n and heads % n == 0) for n in sizes[-1]):
        raise _refuse(operands, "leading axes that broadcast, or with enable_gqa, heads that divide query's")
    if k.shape[-3] != v.shape[-3]:
        k, v = _with_heads(k, heads), _with_heads(v, heads)
    q, k, v = (_with_one_batch_axis(x, batch) for x in (_with_heads(q, heads), k, v))
    if attn_mask is not None and len(batch) > 1 and attn_mask.ndim > 3:
        attn_mask = _with_one_batch_axis(attn_mask, batch)

    out = of_any_width(q, k, v, *mask_and_bias(attn_mask), causal, scale, dropout_p)
    return out.reshape((*batch, *out.shape[1:])[-axes:])


def _needs_no_broadcasting(q: Any, k: Any, v: Any, enable_gqa: bool) -> bool:
    """For the three shapes."""
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return bool(q[1] == k[1] or (enable_gqa and k[1] and q[1] % k[1] == 0))


def _refuse(operands: list[Tensor], expected: str) -> ValueError:
    q, k, v = (tuple(operand.shape) for operand in operands)
    return ValueError(f"query has shape {q}, key {k} and value {v}; expected {expected}")


def _broadcast(sizes: tuple[int, int, int]) -> int:
    return sizes[0] if sizes[0] != 1 else sizes[1] if sizes[1] != 1 else sizes[2]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[-3] == heads:
        return tensor
    copies = heads // tensor.shape[-3]
    return tensor.unsqueeze(-3).expand(*tensor.shape[:-2], copies, -1, -1).flatten(-4, -3)


def _with_one_batch_axis(tensor: Tensor, batch: list[int]) -> Tensor:
    if len(batch) == 1 and tensor.shape[0] == batch[0]:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)


def mask_and_bias(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)


def of_any_width(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    bias: Any,
    causal: Any,
    scale: float | None,
    dropout: float,
    **others: Any,
) -> Tensor:
    """Past the kernels' width, the rest of q and k becomes a bias, and v goes in pieces."""
    if not dropout and q.shape[-1] <= MAX_DIM and v.shape[-1] <= MAX_DIM:
        return attention(q, k, v, mask=mask, bias=bias, causal=causal, scale=scale, **others)
    if q.shape[-1] > MAX_DIM and q.shape[-1] == k.shape[-1]:
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        rest = q[..., MAX_DIM:], _with_heads(k[..., MAX_DIM:], q.shape[1]).mT
        scores = matmul(*rest, alpha=scale, out_dtype=torch.promote_types(q.dtype, torch.float32))
        q, k, bias = q[..., :MAX_DIM], k[..., :MAX_DIM], scores if bias is None else scores + bias
    seed = torch.randint(2**62, (), device=q.device) if dropout else None
    options = {"mask": mask, "bias": bias, "causal": causal, "scale": scale, "dropout": dropout, "seed": seed}
    if v.shape[-1] <= MAX_DIM:
        return attention(q, k, v, **options, **others)
    return torch.cat([attention(q, k, piece, **options, **others) for piece in v.split(MAX_DIM, -1)], -1)
