"""The Blocked-ELL container."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .. import _dtypes
from .._runtime import Call, Tensor, check_lengths, fetch_to_host, to_device, view
from .conversion import checked_csr


def _integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if number < least:
        raise ValueError(f"{name} is {number}; expected {least} or more")
    return number


class BlockedEll:
    """A sparse matrix of square blocks, with the same number of slots in every block row.

    The storage is cuSPARSE's and rocSPARSE's.

    Parameters
    ----------
    values : array, (block_rows * block_size, slots * block_size)
        Kept, not copied: what is written to it in place is seen by the next product.
    columns : integer array, (block_rows, slots)
        Each slot's block column. A slot whose index minus `index_base` is negative is padding, wherever it
        stands; repeated blocks add up. It is checked and copied here.
    shape : (rows, cols)
        Need not be a multiple of `block_size`.
    block_size : int
    index_base : 0 or 1
    """

    __array_ufunc__ = None  # so that NumPy does not treat it as a scalar
    _product: ClassVar[Callable[..., Any]]  # `spmm`, which lives a layer above

    def __init__(self, values: Any, columns: Any, shape: Any, block_size: int, index_base: int = 0) -> None:
        self._block_size = size = _integer("block_size", block_size, 1)
        self._index_base = _integer("index_base", index_base, 0)
        if self._index_base > 1:
            raise ValueError(f"index_base is {index_base}; expected 0 or 1")
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise ValueError(f"shape is {shape!r}; expected (rows, cols)")
        self._shape = _integer("shape[0]", shape[0], 0), _integer("shape[1]", shape[1], 0)
        stored, indices = view("values", values), view("columns", columns)
        check_lengths(a=self._shape, values=stored.shape, block=(size,))
        block_rows, block_cols = (-(-length // size) for length in self._shape)
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"columns is {indices.dtype}; expected integers")
        if indices.ndim != 2 or indices.shape[0] != block_rows:
            raise ValueError(f"columns has shape {indices.shape}; expected ({block_rows}, slots)")
        if stored.shape != (expected := (block_rows * size, indices.shape[1] * size)):
            raise ValueError(f"values has shape {stored.shape}; expected {expected}")
        if stored.dtype in _dtypes.FLOAT8:
            raise TypeError(f"values is {stored.dtype}; expected a wider type, since spmm has no float8")
        self._values = stored.numpy() if isinstance(values, list | tuple) else values
        self._dtype = stored.dtype
        self._index(stored, indices, block_cols)

    @property
    def values(self) -> Any:
        """May be written in place."""
        return self._values

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def index_base(self) -> int:
        return self._index_base
