"""What the attention tests share."""

import numpy as np

import numba_kernels as nk
from numba_kernels.testing import assert_attention, random_array
from numba_kernels.testing._bounds import wide


def uniform(queries, keys, dtype, dim=8):
    """With q = 0 and v[j] = j + 1, an output is the mean of j + 1 over the visible keys."""
    v = np.repeat(np.arange(1, keys + 1)[:, None], dim, axis=1).astype(dtype)
    return np.zeros((queries, dim), dtype), np.ones((keys, dim), dtype), v


def check_forward_and_backward(rng, q, k, v, planned=False, deterministic=False, **options):
    given = dict(options)
    if planned and options.get("mask") is not None:
        given["mask"] = nk.plan_mask(given["mask"], (*q.shape[:3], k.shape[2]), given.pop("mask_args", ()))
    out, lse = nk.attention(q, k, v, return_lse=True, **given)
    dout, dlse = random_array(rng, out.shape, out.dtype), random_array(rng, lse.shape, lse.dtype)
    return_dbias = isinstance(options.get("bias"), np.ndarray)
    extras = {"dlse": dlse, "return_dbias": return_dbias, "deterministic": deterministic}
    gradients = nk.attention_backward(dout, q, k, v, out, lse, **extras, **given)
    assert [x.shape for x in gradients] == [
        x.shape for x in (q, k, v, options.get("bias"))[: 3 + return_dbias]
    ]
    found = dict(zip(("out", "lse", "dq", "dk", "dv", "dbias"), (out, lse, *gradients), strict=False))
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
