"""The Blocked-ELL container."""

from typing import Any

import numpy as np
import scipy.sparse

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import (
    Call,
    Fixed,
    Result,
    check_lengths,
    copy_of,
    fetch_to_host,
    open_call,
    outline,
    prepared,
    to_device,
    view,
)
from .._sparse import Csr
from ..layout._pictures import shaded_grid
from . import conversions, copies, cpu, entries
from .block_size import fastest
from .pattern import Pattern, opened
from .product import multiply, product_with
from .solvers import Operator

_CELLS = 128  # the most along each side of the picture


def _checked_columns(columns: np.ndarray, index_base: int, block_cols: int) -> np.ndarray:
    if columns.size >= 2**31:
        raise ValueError(f"columns has {columns.size:,} slots; expected fewer than 2 ** 31")
    if columns.size and int(columns.max()) - index_base >= block_cols:
        expected = f"at most {block_cols - 1 + index_base}, the last block column"
        raise ValueError(f"columns holds {columns.max()}; expected {expected}")
    checked = np.maximum(columns.astype(np.int64), -(2**31) + 1).astype(np.int32)
    checked.flags.writeable = False
    return checked


@prepared
def _transposed(by_columns: Fixed, values: Any) -> Any:
    stored, (facts, index) = view("values", values), opened(by_columns)
    with open_call(None, stored, index) as call:
        result = Result(call, (facts.block_rows * facts.size, facts.longest * facts.size), stored.dtype)
        if result.tensor.size:
            run = cpu.transpose if call.backend == "cpu" else copies.transpose
            run(call, facts, call.input(stored), result.tensor, call.input(index))
        return result.deliver()


class BlockedEll(Operator):
    """A sparse matrix of square blocks, with the same number of slots in every block row.

    The storage is cuSPARSE's and rocSPARSE's. It is a SciPy `LinearOperator`, so solvers take it as it is.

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

    def __init__(self, values: Any, columns: Any, shape: Any, block_size: int, index_base: int = 0) -> None:
        size, base = (
            _dtypes.integer("block_size", block_size, 1),
            _dtypes.integer("index_base", index_base, 0),
        )
        if base > 1:
            raise ValueError(f"index_base is {index_base}; expected 0 or 1")
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise ValueError(f"shape is {shape!r}; expected (rows, cols)")
        shape = _dtypes.integer("shape[0]", shape[0], 0), _dtypes.integer("shape[1]", shape[1], 0)
        stored, indices = outline("values", values), view("columns", columns)
        check_lengths(a=shape, values=stored.shape, block=(size,))
        block_rows, block_cols = (ceil_div(length, size) for length in shape)
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"columns is {indices.dtype}; expected integers")
        if indices.ndim != 2 or indices.shape[0] != block_rows:
            raise ValueError(f"columns has shape {indices.shape}; expected ({block_rows}, slots)")
        if stored.shape != (expected := (block_rows * size, indices.shape[1] * size)):
            raise ValueError(f"values has shape {stored.shape}; expected {expected}")
        if stored.dtype in _dtypes.FLOAT8:
            raise TypeError(f"values is {stored.dtype}; expected a wider type, since spmm has no float8")
        self._values = stored.numpy() if isinstance(values, list | tuple) else values
        self._pattern = Pattern(_checked_columns(fetch_to_host(indices), base, block_cols), shape, size, base)
        if stored.device is not None:
            self._pattern.beside(self._values)

    @classmethod
    def _of(cls, pattern: Pattern, values: Any) -> "BlockedEll":
        made = cls.__new__(cls)
        made._pattern, made._values = pattern, values
        pattern.beside(values)
        return made

    @classmethod
    def from_scipy(cls, matrix: Any, block_size: int | str = "auto") -> "BlockedEll":
        """The blocks of a sparse matrix that hold a stored entry.

        "auto" takes the size that should multiply fastest. Padding to over 10 times the entries warns.
        """
        rows = None
        if isinstance(block_size, str):
            if block_size != "auto":
                raise ValueError(f"block_size is {block_size!r}; expected an integer or 'auto'")
            block_size = fastest(rows := Csr(matrix).to_scipy())
        size = _dtypes.integer("block_size", block_size, 1)
        check_lengths(block=(size,))
        if scipy.sparse.issparse(matrix) and matrix.format == "bsr" and matrix.blocksize == (size, size):
            return cls(*conversions.from_blocks(matrix), matrix.shape, size)
        rows = Csr(matrix).to_scipy() if rows is None else rows
        return cls(*conversions.from_entries(rows.tocoo(), size), rows.shape, size)

    @classmethod
    def from_dense(cls, array: Any, block_size: int) -> "BlockedEll":
        """The blocks of a dense matrix that hold a non-zero, in the array's library and on its device."""
        size, dense = _dtypes.integer("block_size", block_size, 1), view("array", array)
        if dense.ndim != 2:
            raise ValueError(f"array has shape {dense.shape}; expected a matrix")
        check_lengths(array=dense.shape, block=(size,))
        return cls(*conversions.from_dense(dense, size), dense.shape, size)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The non-zero entries. SciPy has no 16-bit floats, so those become float32."""
        values = fetch_to_host(view("values", self._values, detached=True)).astype(
            _dtypes.widened(self.dtype), copy=False
        )
        return conversions.to_entries(values, self.columns - self.index_base, self.shape, self.block_size)

    def to_device(self) -> "BlockedEll":
        """A copy on the GPU. On a backend other than "cuda", a copy where it is."""
        return self._of(self._pattern, to_device(view("values", self._values)))

    def astype(self, dtype: Any) -> "BlockedEll":
        """A copy with values of another type."""
        stored, dtype = view("values", self._values), _dtypes.parse(dtype)
        if dtype in _dtypes.FLOAT8 or (stored.dtype.kind == "c" and dtype.kind != "c"):
            raise TypeError(
                f"dtype is {dtype}; expected a type that spmm takes and that can hold {stored.dtype}"
            )
        if isinstance(self._values, np.ndarray):
            return self._of(self._pattern, self._values.astype(dtype))
        with Call(None, stored) as call:
            return self._of(self._pattern, copy_of(call, call.input(stored), dtype))

    @property
    def T(self) -> "BlockedEll":
        """The transpose, with a copy of the values as they are now. Its pattern is worked out only once."""
        stored, listing, size = view("values", self._values), self._pattern.by_columns, self.block_size
        facts = listing.facts
        conversions.refuse_if_too_large(
            facts.block_rows, facts.longest, size, stored, "use rmatvec, which needs no padding"
        )
        return self._of(self._pattern.transposed, _transposed(listing.beside(self._values), self._values))

    def diagonal(self, k: int = 0) -> Any:
        """The entries (i, i + k), in the library of `values` and on their device."""
        offset = _dtypes.integer("k", k, -(2**63))
        return entries.diagonal(self._pattern.beside(self._values), self._values, offset)

    def _transpose(self) -> "BlockedEll":
        return self.T

    def _times(self, b: Any) -> Any:
        if type(b) is np.ndarray and (plain := cpu.plain_product(self._pattern, self._values, b)) is not None:
            return plain
        return product_with(self._pattern.beside(self._values), self._values, b)

    def _adjoint_times(self, x: Any) -> Any:
        is_real = type(x) is np.ndarray and x.dtype.kind == "f"
        if (
            is_real
            and (plain := cpu.plain_product(self._pattern.by_columns, self._values, x, True)) is not None
        ):
            return plain
        return multiply(self._pattern, self._values, x, transposed=True, conj_a=True)

    def _from_the_left(self, x: Any) -> Any:
        return multiply(self._pattern, self._values, x, transposed=True, by_rows=True)

    def _scaled(self, factor: complex) -> "BlockedEll":
        return self._of(self._pattern, entries.scaled(self._values, factor))

    def __reduce__(self) -> tuple[Any, ...]:
        """The values go as a NumPy array, so that a pickle opens with no GPU and no other library."""
        values = fetch_to_host(view("values", self._values, detached=True))
        return BlockedEll, (values, self.columns, self.shape, self.block_size, self.index_base)

    def __repr__(self) -> str:
        device, (rows, cols) = view("values", self._values, detached=True).device, self.shape
        blocks = (
            f"{self._pattern.facts.blocks} blocks of {self.block_size} in {self.columns.shape[1]} slots a row"
        )
        place = "the host" if device is None else f"GPU {device}"
        return f"<BlockedEll {rows} x {cols} of {self.dtype}, {blocks}, on {place}>"

    def _repr_html_(self) -> str:
        """The block pattern. In a large one, a cell stands for a square of blocks."""
        grid = [ceil_div(length, self.block_size) for length in self.shape]
        scale = max(ceil_div(max(grid), _CELLS), 1)
        counts = np.zeros([ceil_div(length, scale) for length in grid])
        block_row, _, block_col = self._pattern.entries
        np.add.at(counts, (block_row // scale, block_col // scale), 1)
        return shaded_grid(
            counts / scale**2, repr(self)[1:-1] + f"; a cell is {scale} x {scale} blocks" * (scale > 1)
        )

    @property
    def columns(self) -> np.ndarray:
        """A read-only int32 array on the host."""
        return self._pattern.columns

    @property
    def fill(self) -> float:
        """The share of `values` that is not zero. Padding counts as zero."""
        values, size = fetch_to_host(view("values", self._values, detached=True)), self.block_size
        rows, slots = self.columns.shape
        used = (self.columns >= self.index_base)[:, None, :, None]
        return float(
            np.count_nonzero((values.reshape(rows, size, slots, size) != 0) & used) / max(values.size, 1)
        )

    @property
    def nnz(self) -> int:
        """The entries of the stored blocks, up to the matrix's edges. As in SciPy's BSR, zeros count."""
        (block_row, _, block_col), size = self._pattern.entries, self.block_size
        down, across = (
            np.minimum(n - at * size, size) for n, at in zip(self.shape, (block_row, block_col), strict=True)
        )
        return int(down @ across)

    @property
    def values(self) -> Any:
        """May be written in place."""
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        if values is not self._values:  # `a.values -= step` ends by assigning the same array
            raise AttributeError("values cannot be replaced; write to it in place, or make a new BlockedEll")

    @property
    def shape(self) -> tuple[int, int]:
        return self._pattern.facts.shape

    @property
    def dtype(self) -> np.dtype:
        return outline("values", self._values).dtype

    @property
    def block_size(self) -> int:
        return self._pattern.facts.size

    @property
    def index_base(self) -> int:
        return self._pattern.index_base
