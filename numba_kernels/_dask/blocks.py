"""Blocks on the host, NumPy arrays or canonical `csr_array`s: taking them in, cutting and joining."""

from typing import Any

import numpy as np
import scipy.sparse

from .._runtime import Call, Shape, Tensor, using, view
from .._sparse.canonical import canonical
from .._sparse.csr import source_of
from .._sparse.rows import scipy_of_rows
from .._sparse.sources import Source


def on_host(name: str, tensor: Tensor) -> Tensor:
    if tensor.device is not None:
        raise TypeError(f"{name} is on GPU {tensor.device}; expected it on the host, where blocks travel")
    return tensor


def csr_of(source: Source) -> scipy.sparse.csr_array:
    """Checked, sorted and without repeats. It may share the source's memory."""
    on_host(source.name, source.values)
    with using("cpu"), Call(None, *source.tensors) as call:
        return scipy_of_rows(canonical(call, source), source.shape[1])


def pattern_of(source: Source) -> scipy.sparse.csr_array:
    """True at each stored entry."""
    matrix = csr_of(source)
    return scipy.sparse.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)


def check_chunk(name: str, kind: str, shape: Shape, dtype: np.dtype, chunk: Any) -> Any:
    """A dask array only declares what its chunks will be. `kind` is "dense", "sparse" or "pattern"."""
    name = f"a chunk of {name}"
    if kind == "dense":
        block = on_host(name, view(name, chunk)).numpy()
    elif kind == "sparse":
        block = csr_of(source_of(name, chunk))
    else:
        block = pattern_of(source_of(name, chunk, reads_values=False))
    if (block.shape, block.dtype) != (shape, dtype):
        raise ValueError(
            f"{name} is {block.dtype} of shape {block.shape}; expected {dtype} of shape {shape}, as declared"
        )
    return block


def cut(block: Any, where: tuple[slice, ...]) -> Any:
    """A copy, since a view would keep the whole alive."""
    return np.array(block[where]) if isinstance(block, np.ndarray) else block[where]


def join_dense(shape: Shape, dtype: np.dtype, places: list[tuple[slice, ...]], *pieces: Any) -> np.ndarray:
    whole = np.empty(shape, dtype)
    for place, piece in zip(places, pieces, strict=True):
        whole[place] = piece
    return whole


def join_sparse(
    shape: Shape, dtype: np.dtype, places: list[tuple[slice, ...]], *pieces: Any
) -> scipy.sparse.csr_array:
    """Stored zeros stay."""
    if not pieces:
        return scipy.sparse.csr_array(shape, dtype=dtype)
    entries = [piece.tocoo() for piece in pieces]
    index = scipy.sparse.get_index_dtype(maxval=max(shape))
    coords = tuple(
        np.concatenate(
            [e.coords[axis].astype(index) + p[axis].start for e, p in zip(entries, places, strict=True)]
        )
        for axis in range(2)
    )
    return scipy.sparse.csr_array((np.concatenate([e.data for e in entries]), coords), shape)


def transpose(block: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    return block.T.tocsr()
