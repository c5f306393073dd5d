"""Attention on the CPU: the same online softmax, over tiles that NumPy's BLAS multiplies."""

import itertools
from typing import Any

import numpy as np

from .. import _dtypes
from .._runtime import Call, Tensor, in_parallel

_QUERIES, _KEYS = 128, 512  # a tile of scores that stays in the cache


def attention(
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
    batch, heads, queries, _ = q.shape
    keys, group, dtype = k.shape[2], heads // k.shape[1], _dtypes.widened(dtype)
    all_q, all_k, all_v, all_out = (tensor.numpy() for tensor in (q, k, v, out))
    all_lse = lse and lse.numpy().reshape(q.shape[:3])
    together = max(_QUERIES // queries, 1) * max(_KEYS // max(keys, 1), 1)  # short heads share a tile
    together = min(together, max(2**22 // (min(keys, _KEYS) * (k.shape[3] + v.shape[3]) + 1), 1))
    tiles = list(itertools.product(range(0, batch * heads, together), range(0, queries, _QUERIES)))

    def work(start: int, stop: int) -> None:
        for first_head, first_query in tiles[start:stop]:
            entry, head = np.divmod(np.arange(first_head, min(first_head + together, batch * heads)), heads)
            rows = slice(first_query, min(first_query + _QUERIES, queries))
            ends = np.minimum(np.arange(rows.start, rows.stop) + shift + 1, keys)[:, None]
            q_tile = all_q[entry, head, rows].astype(dtype, copy=False)
            highest = np.full((*q_tile.shape[:2], 1), -np.inf, dtype)
            total, acc = np.zeros_like(highest), np.zeros((*q_tile.shape[:2], v.shape[3]), dtype)
            with np.errstate(all="ignore"):
                for first in range(0, ends.max(), _KEYS):
                    cols = slice(first, min(first + _KEYS, ends.max()))
                    scores = q_tile @ all_k[entry, head // group, cols].astype(dtype, copy=False).mT
                    scores *= dtype.type(scale)
                    if cols.stop > ends.min():
                        np.copyto(scores, -np.inf, where=np.arange(cols.start, cols.stop) >= ends)
                    previous, highest = highest, np.maximum(highest, scores.max(-1, keepdims=True))
                    reference = np.where(highest == -np.inf, 0, highest)
                    fade, weights = np.exp(previous - reference), np.exp(scores - reference, out=scores)
                    total = total * fade + weights.sum(-1, keepdims=True)
                    acc = acc * fade + weights @ all_v[entry, head // group, cols].astype(dtype, copy=False)
                all_out[entry, head, rows] = np.where(total == 0, 0, acc / total)
                if lse:
                    all_lse[entry, head, rows] = (highest + np.log(total))[..., 0]

    in_parallel("attention_cpu", len(tiles), work)
