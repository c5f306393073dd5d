"""The Blocked-ELL container."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from .. import _dtypes
from .._runtime import Call, Tensor, check_lengths, copy_of, fetch_to_host, to_device, view
from . import blocking
from .csr import Csr


def _integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if number < least:
        raise ValueError(f"{name} is {number}; expected {least} or more")
    return number


def _checked_columns(columns: np.ndarray, index_base: int, block_cols: int) -> np.ndarray:
    if columns.size >= 2**31:
        raise ValueError(f"columns has {columns.size:,} slots; expected fewer than 2 ** 31")
    if columns.size and int(columns.max()) - index_base >= block_cols:
        expected = f"at most {block_cols - 1 + index_base}, the last block column"
        raise ValueError(f"columns holds {columns.max()}; expected {expected}")
    checked = np.maximum(columns.astype(np.int64), -(2**31) + 1).astype(np.int32)
    checked.flags.writeable = False
    return checked


class BlockedEll:
    """A sparse matrix of square blocks, with the same number of slots in every block row.

    The storage is cuSPARSE's and rocSPARSE's.

    Parameters
    ----------
    values : array, (block_rows * block_size, slots * block_size)
        Kept, not copied: what is written to it in place is seen by the next product.
    columns : integer array, (block_rows, slots)
        Each slot's block column. A slot whose index minus `index_base` is negative is padding, wherever it
        stands; repeated blocks add up. It is checked and copied here, on the host.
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
        self._host_columns = columns = _checked_columns(fetch_to_host(indices), self._index_base, block_cols)
        block_row, slots = np.nonzero(columns >= self._index_base)
        starts = np.searchsorted(block_row, np.arange(block_rows + 1))
        with Call(None, stored) as call:
            # The tensor-core kernel and the CPU walk `_blocks`, a list of the slots that are not padding.
            self._columns, *self._blocks = (
                call.lasting(Tensor.of(array.astype(np.int32)), stored.device)
                for array in (columns, starts, slots, columns[block_row, slots] - self._index_base)
            )
            call.wait()

    @classmethod
    def from_scipy(cls, matrix: Any, block_size: int) -> "BlockedEll":
        """The blocks of a sparse matrix that hold a stored entry."""
        size, entries = _integer("block_size", block_size, 1), Csr(matrix).to_scipy()
        return cls(*blocking.from_entries(entries.tocoo(), size), entries.shape, size)

    @classmethod
    def from_dense(cls, array: Any, block_size: int) -> "BlockedEll":
        """The blocks of a dense matrix that hold a non-zero, in the array's library and on its device."""
        size, dense = _integer("block_size", block_size, 1), view("array", array)
        if dense.ndim != 2:
            raise ValueError(f"array has shape {dense.shape}; expected a matrix")
        check_lengths(array=dense.shape, block=(size,))
        return cls(*blocking.from_dense(dense, size), dense.shape, size)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The non-zero entries. SciPy has no 16-bit floats, so those become float32."""
        values = fetch_to_host(view("values", self._values)).astype(_dtypes.widened(self._dtype), copy=False)
        return blocking.to_entries(
            values, self._host_columns - self._index_base, self._shape, self._block_size
        )

    def to_device(self) -> "BlockedEll":
        """A copy on the GPU. On a backend other than "cuda", a copy where it is."""
        return self._with_values(to_device(view("values", self._values)))

    def astype(self, dtype: Any) -> "BlockedEll":
        """A copy with values of another type."""
        stored, dtype = view("values", self._values), _dtypes.parse(dtype)
        if dtype in _dtypes.FLOAT8 or (stored.dtype.kind == "c" and dtype.kind != "c"):
            raise TypeError(
                f"dtype is {dtype}; expected a type that spmm takes and that can hold {stored.dtype}"
            )
        if isinstance(self._values, np.ndarray):
            return self._with_values(self._values.astype(dtype))
        with Call(None, stored) as call:
            return self._with_values(copy_of(call, call.input(stored), dtype))

    def _with_values(self, values: Any) -> "BlockedEll":
        return BlockedEll(values, self._host_columns, self._shape, self._block_size, self._index_base)

    def __matmul__(self, b: Any) -> Any:
        return BlockedEll._product(self, b)

    def matvec(self, x: Any) -> Any:
        """`self @ x`, by the name that SciPy's iterative solvers look for."""
        return self @ x

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockedEll, (self._values, self._host_columns, self._shape, self._block_size, self._index_base)

    def __repr__(self) -> str:
        place = "host" if self._columns.device is None else f"GPU {self._columns.device}"
        blocks = (
            f"{self._blocks[1].size} blocks of {self._block_size} in {self._columns.shape[1]} slots a row"
        )
        return f"<BlockedEll {self._shape[0]} x {self._shape[1]} of {self._dtype}, {blocks}, on the {place}>"

    @property
    def columns(self) -> np.ndarray:
        """A read-only int32 array on the host."""
        return self._host_columns

    @property
    def fill(self) -> float:
        """The share of `values` that is not zero. Padding counts as zero."""
        values, size = fetch_to_host(view("values", self._values)), self._block_size
        rows, slots = self._host_columns.shape
        used = (self._host_columns >= self._index_base)[:, None, :, None]
        return float(
            np.count_nonzero((values.reshape(rows, size, slots, size) != 0) & used) / max(values.size, 1)
        )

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
