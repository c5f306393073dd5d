"""All four operations on a GPU worker."""

import numpy as np
import pytest

import numba_kernels as nk
from numba_kernels.testing import (
    assert_attention,
    random_array,
    random_sparse,
)

from .cluster import assert_same, blocked, by_document, local_client, whole_numbers


@pytest.mark.gpu
def test_on_a_gpu(rng):
    # Blocks this small, of one shape and type, need few kernels. The expected results need none.
    graph = random_sparse(rng, (8, 8), 0.6, np.int64)
    a, b = blocked(rng, (32, 32), 16, np.float16), whole_numbers(rng, (32, 16), np.float16)
    q, k, v = (random_array(rng, (1, 2, 128, 64), np.float16) for _ in range(3))
    options = {"causal": True, "alibi_slopes": np.random.default_rng(1).random(2)}
    options |= {"mask": by_document, "mask_args": (np.arange(128) // 40, 3)}
    with local_client(1) as client, client.as_current(), nk.using("cuda"):
        count = nk.dask.triangle_count(graph, chunks=4)
        pairs = nk.dask.masked_spgemm(graph, graph, graph, semiring="plus_pair", transpose_b=True, chunks=4)
        product = nk.dask.spmm(a, b, chunks=16)
        out = nk.dask.attention(q, k, v, chunks=64, **options)
    with nk.using("cpu"):
        assert count == nk.triangle_count(graph) > 0
        assert_same(pairs, nk.masked_spgemm(graph, graph, graph, semiring="plus_pair", transpose_b=True))
        assert_same(product, nk.spmm(a, b))
    assert_attention(out, q, k, v, **options)
