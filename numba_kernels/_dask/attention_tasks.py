"""The workers' side of attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _attention
from .._runtime import Shape
from . import positions

Part = tuple[np.ndarray, np.ndarray]  # out and lse over some keys, with all their axes and never 16 bits


@dataclass(frozen=True)
class Rules:
    """What all the tasks of a call share. A mask or a bias is None here unless it is a function."""

    dtype: np.dtype
    options: dict[str, Any]
    mask: Any
    bias: Any
    mask_count: int  # how many of a task's extras are the mask's; the others are the bias's


def _four_axes(block: np.ndarray) -> np.ndarray:
    return block.reshape((1,) * (4 - block.ndim) + block.shape)


def attention_block(rules: Rules, band: positions.Band, slopes: Any, *inputs: Any) -> Part:
    q, k, v = map(_four_axes, inputs[:3])
    options = dict(rules.options, mask=rules.mask, bias=rules.bias)
    split = 3 + rules.mask_count
    for name, extras in (("mask", inputs[3:split]), ("bias", inputs[split:])):
        if len(extras) == 1:  # an array, since a function has at least its corner
            extras = (_four_axes(extras[0])[..., : band.queries, : band.keys],)
        if options[name] is not None:
            options[f"{name}_args"] = extras
        elif extras:
            options[name] = extras[0]
    if slopes is not None:
        options["bias_args"] = (slopes, band.shift, *options["bias_args"])
    out, lse = np.zeros((*q.shape[:3], v.shape[3]), rules.dtype), np.full(q.shape[:3], -np.inf, rules.dtype)
    rows, cols = np.s_[:, :, : band.queries], np.s_[:, :, : band.keys]
    _, lse[rows] = _attention.attention(
        q[rows], k[cols], v[cols], window=band.window, return_lse=True, out=out[rows], **options
    )
    return out, lse


def sink_part(sinks: np.ndarray, shape: Shape, queries: int) -> Part:
    """The sinks as a part of their own, so that they count once. Only the first `queries` are in use."""
    lse = np.full(shape[:3], -np.inf, sinks.dtype)
    lse[..., :queries] = sinks[:, None]
    return np.zeros(shape, sinks.dtype), lse


def merge_parts(*parts: Part) -> Part:
    return _attention.merge_attention(*zip(*parts, strict=True))


def finish_attention(part: Part | None, which: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The output (0) or the lse (1), with the caller's axes."""
    if part is None:
        return np.full(shape, (0, -np.inf)[which], dtype)
    return part[which].reshape(shape).astype(dtype, copy=False)
