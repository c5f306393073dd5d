"""What the attention tests share."""

from dataclasses import replace

import numpy as np

import numba_kernels as nk
from numba_kernels._attention import config_sm80
from numba_kernels.testing import assert_attention, random_array
from numba_kernels.testing._bounds import wide


def uniform(queries, keys, dtype, dim=8):
    """With q = 0 and v[j] = j + 1, an output is the mean of j + 1 over the visible keys."""
    v = np.repeat(np.arange(1, keys + 1)[:, None], dim, axis=1).astype(dtype)
    return np.zeros((queries, dim), dtype), np.ones((keys, dim), dtype), v


def change_tilings(monkeypatch, forward, backward):
    """The `mma.sync` kernels' tilings get these fields."""

    def changed(usual, fields):
        return lambda *args: (tiling := usual(*args)) and replace(tiling, **fields)

    for name, fields in ("mma_tiling", forward), ("backward_tiling", backward):
        monkeypatch.setattr(config_sm80, name, changed(getattr(config_sm80, name), fields))


def check_forward_and_backward(rng, q, k, v, planned=False, deterministic=None, **options):
    given = dict(options)
    if planned and options.get("mask") is not None:
        given["mask"] = nk.plan_mask(given["mask"], (*q.shape[:3], k.shape[2]), given.pop("mask_args", ()))
    out, lse = nk.attention(q, k, v, return_lse=True, **given)
    dout, dlse = random_array(rng, out.shape, out.dtype), random_array(rng, lse.shape, lse.dtype)
    arrays = {name: options[name] for name in ("bias", "sinks") if isinstance(options.get(name), np.ndarray)}
    extras = {"dlse": dlse, "deterministic": deterministic} | {f"return_d{name}": True for name in arrays}
    gradients = nk.attention_backward(dout, q, k, v, out, lse, **extras, **given)
    arrays = {"q": q, "k": k, "v": v, **arrays}
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in arrays.values()]
    found = {"out": out, "lse": lse} | {f"d{name}": x for name, x in zip(arrays, gradients, strict=True)}
    assert_attention(found, q, k, v, dout, wide(dlse), **options)


def paged(rng, k, v, page_size, lengths):
    """Shuffled pages, with NaN in every unused slot and nonsense in every unused entry of the table."""
    batch, heads, keys, _ = k.shape
    slots = -(-keys // page_size)
    table = rng.permutation(batch * slots + 2)[: batch * slots].reshape(batch, slots)
    caches = [np.full((batch * slots + 2, page_size, heads, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for entry, length in enumerate(lengths):
        page, slot = np.divmod(np.arange(length), page_size)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[table[entry, page], slot] = x[entry, :, :length].swapaxes(0, 1)
        table[entry, -(-length // page_size) :] = -7
    return *caches, table, lengths


def packed(padded, lengths):
    """From (batch, heads, length, dim) to (tokens, heads, dim), with 2 tokens of NaN before and 3 after."""
    nans = np.full((3, padded.shape[1], *padded.shape[3:]), np.nan, padded.dtype)
    used = (x[:, :length].swapaxes(0, 1) for x, length in zip(padded, lengths, strict=True))
    return np.concatenate([nans[:2], *used, nans]), np.cumsum([2, *lengths])


def unpacked(tokens, lengths, unused=0):
    """The reverse. The tokens of no sequence must hold `unused`, as the padding then does."""
    assert (tokens[:2] == unused).all() and (tokens[-3:] == unused).all()
    padded = np.full((len(lengths), tokens.shape[1], max(lengths), *tokens.shape[2:]), unused, tokens.dtype)
    for entry, part in zip(padded, np.split(tokens[2:-3], np.cumsum(lengths)[:-1]), strict=True):
        entry[:, : len(part)] = part.swapaxes(0, 1)
    return padded


def check_packed_queries(rng, dtype, q_lengths, kv_lengths, page_size, dim=8, **options):
    """`attention_paged` with `q_offsets`, for 4 heads on 2."""
    q, k, v = (
        random_array(rng, (len(q_lengths), heads, max(lengths), dim), dtype)
        for heads, lengths in ((4, q_lengths), (2, kv_lengths), (2, kv_lengths))
    )
    (tokens, offsets), cache = packed(q, q_lengths), paged(rng, k, v, page_size, kv_lengths)
    out, lse = nk.attention_paged(tokens, *cache, q_offsets=offsets, return_lse=True, **options)
    found = {"out": unpacked(out, q_lengths), "lse": unpacked(lse.T, q_lengths, -np.inf)}
    assert_attention(found, q, k, v, q_lengths=q_lengths, kv_lengths=kv_lengths, **options)
