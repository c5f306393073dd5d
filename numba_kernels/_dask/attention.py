"""Attention over chunks of queries and keys, joined by `merge_attention`."""

import itertools
from typing import Any

import numpy as np

from . import blocks
from .attention_job import ChunkedAttention
from .attention_tasks import finish_attention
from .graph import Graph
from .operands import gathered, is_chunked
from .spans import positive


def attention(
    q: Any,
    k: Any,
    v: Any,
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
    return_lse: bool = False,
    precision: str = "ieee",
    chunks: int | None = None,
) -> Any:
    """`nk.attention` on the current Dask client, without dropout.

    Parameters
    ----------
    q, k, v, mask, bias
        As for `nk.attention`, or dask arrays. If any is one, the results are lazy dask arrays. A function
        gets positions in the whole.
    mask_args, bias_args, alibi_slopes, sinks, q_lengths, kv_lengths
        In memory. Each task gets the whole of an array among the args.
    causal, scale, window, softcap, return_lse, precision
        As for `nk.attention`. Chunks that `causal`, `window` or the lengths hide get no task.
    chunks : int, optional
        The queries, and the keys, in a chunk. By default the dask arrays' own chunks, or else 4096.
    """
    arguments = dict(locals())
    graph, chunks = Graph(), positive("chunks", chunks)
    job = ChunkedAttention(graph, arguments)
    *grid, keys = job.grid(chunks)
    parts = [job.merged(keys, *spans) for spans in itertools.product(*grid)]

    shape, axes = job.request.out_shape, job.request.given["q"].ndim
    out_grid = [*grid, [range(shape[-1])]][-axes:]
    wanted = [(out_grid, job.request.dtype), (out_grid[:-1], job.dtype)][: 2 if return_lse else 1]
    results = [
        [
            graph.task(finish_attention, part, which, tuple(map(len, spans)), dtype)
            for part, spans in zip(parts, itertools.product(*spanned), strict=True)
        ]
        for which, (spanned, dtype) in enumerate(wanted)
    ]
    if any(map(is_chunked, (q, k, v, mask, bias))):
        arrays = [
            graph.array(result, spanned, np.empty((0,) * len(spanned), dtype))
            for result, (spanned, dtype) in zip(results, wanted, strict=True)
        ]
    else:
        done, library = graph.compute(list(itertools.chain(*results))), job.request.given["q"].library
        arrays = [
            library.from_host(gathered(blocks.join_dense, *form, done[n * len(parts) : (n + 1) * len(parts)]))
            for n, form in enumerate(wanted)
        ]
    return tuple(arrays) if return_lse else arrays[0]
