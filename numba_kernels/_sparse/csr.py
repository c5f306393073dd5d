"""The CSR container, and the way in and out for every sparse argument and result."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from .._dtypes import int32
from .._runtime import Call, Fixed, Tensor, copy_of
from .._runtime.libraries import NUMPY
from ..device._csr import CsrMatrix
from .assembly import transpose, transposition, with_values_of
from .canonical import canonical, checked_entries
from .rows import map_rows, scipy_of_rows, tensors_of
from .sources import Source, foreign_matrix, foreign_source, is_sparse, storable_type


class Csr:
    """A checked matrix with sorted rows and no repeats, which can stay on the GPU between calls.

    `Csr(matrix)` copies a sparse matrix of SciPy, CuPy or PyTorch, and leaves it on the host or the GPU.
    Repeated entries add up, and stored zeros stay. The pattern cannot be changed.
    """

    __array_ufunc__ = None  # so that NumPy leaves `x @ c` to us
    _settled: Fixed | None = None

    def __init__(self, matrix: Any) -> None:
        source = source_of("matrix", matrix)
        with Call(None, *source.tensors) as call:
            self._hold(
                call, _unshared(call, canonical(call, source), source), source.shape, source.values.device
            )
            self._settle(call)

    @classmethod
    def _of(cls, rows: CsrMatrix, shape: tuple[int, int]) -> "Csr":
        """Around rows that are canonical, and that only containers hold."""
        made = cls.__new__(cls)
        made._rows, made._shape, made._memo = rows, shape, {}
        return made

    def _hold(self, call: Call, rows: CsrMatrix, shape: tuple[int, int], device: int | None) -> "Csr":
        self._rows, self._shape = map_rows(lambda tensor: call.lasting(tensor, device), rows), shape
        self._memo: dict[str, Any] = {}
        return self

    def _settle(self, call: Call) -> None:
        """Wait for the arrays, after which a prepared call may use them on any stream."""
        call.wait()
        self._rows = map_rows(
            lambda each: each if each.device is None else call.constant(each, each.device), self._rows
        )
        self._settled = Fixed((self._shape, *tensors_of(self._rows)))

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Csr":
        """From any SciPy format, array or matrix class."""
        return cls(matrix)

    def to_device(self) -> "Csr":
        """The matrix on the GPU. On a backend other than "cuda", a copy on the host."""
        with Call(None, *tensors_of(self._rows)) as call:
            rows = _unshared(call, self._rows, source_of("matrix", self))
            moved = Csr.__new__(Csr)._hold(call, rows, self._shape, call.device)
            moved._settle(call)
            return moved

    def to_scipy(self) -> scipy.sparse.csr_array:
        with Call(None, *tensors_of(self._rows)) as call:
            return scipy_of_rows(
                map_rows(lambda tensor: call.lasting(tensor, None), self._rows), self._shape[1]
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._rows.values.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self._rows.values.size

    @property
    def indptr(self) -> Any:
        """Where each row starts, and the last one ends. Read-only on the host; on a GPU, a copy."""
        return _read_only(self._rows.starts)

    @property
    def indices(self) -> Any:
        """Each entry's column. Read-only on the host; on a GPU, a copy."""
        return _read_only(self._rows.columns)

    @property
    def data(self) -> Any:
        """The values themselves, which may be written in place: a NumPy array or, on a GPU, a Numba one."""
        values = self._rows.values
        if values.device is None:
            return values.numpy()
        with Call(None, values) as call:
            call.wait()
            return NUMPY.lend(values.owner, values.shape, values.dtype, 0)

    @property
    def T(self) -> "Csr":
        """The transpose, with a copy of the values. Its pattern is found once, and then kept."""
        source = source_of("matrix", self)
        with Call(None, *source.tensors) as call:
            rows = transposed_rows(call, source, *rows_here(call, source))
            return deliver_rows(call, rows, self._shape[::-1], source)

    def __matmul__(self, other: Any) -> Any:
        library = sys.modules["numba_kernels"]  # the products are built on this class
        return (library.spgemm if isinstance(other, Csr) or is_sparse(other) else library.spmm)(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        library = sys.modules["numba_kernels"]
        if is_sparse(other):
            return library.spgemm(other, self)
        product = library.spmm(self.T, other, trans_b="T")
        return product.T if product.ndim == 2 else product

    def __reduce__(self) -> tuple[Any, ...]:
        return Csr, (self.to_scipy(),)

    def __repr__(self) -> str:
        place = "host" if self._rows.values.device is None else f"GPU {self._rows.values.device}"
        return (
            f"<Csr {self._shape[0]} x {self._shape[1]} of {self.dtype}, {self.nnz} entries, on the {place}>"
        )


def _unshared(call: Call, rows: CsrMatrix, source: Source) -> CsrMatrix:
    """Containers on a GPU share their indices, but must not share the values."""
    if source.library != "csr" or rows.values.device is None:
        return rows
    if call.device is None:
        return replace(rows, values=call.input(rows.values))
    return replace(
        rows, values=call.copy(call.empty(rows.values.shape, rows.values.dtype, True), rows.values)
    )


def _read_only(indices: Tensor) -> Any:
    if indices.device is None:
        array = indices.numpy().view()
        array.flags.writeable = False
        return array
    with Call(None, indices) as call:  # a Numba array cannot be read-only
        return copy_of(call, call.input(indices), indices.dtype)


def pattern_as_stored(source: Source) -> Csr:
    """A checked CSR matrix's pattern, neither sorted nor rid of repeats: only for plain sums of products."""
    with Call(None, *source.tensors) as call:
        entries = checked_entries(call, source)
        starts, columns = (call.packed(each, int32) for each in (entries.major, entries.minor))
        starts, columns = (call.lasting(each, source.minor.device) for each in (starts, columns))
        return Csr._of(CsrMatrix(entries.majors, starts, columns, columns), source.shape)


def source_of(name: str, matrix: Any, reads_values: bool = True) -> Source:
    """The caller's sparse argument `name`."""
    if isinstance(matrix, Source):
        return matrix
    if isinstance(matrix, Csr):
        return Source(name, "csr", "csr", matrix.shape, *tensors_of(matrix._rows), matrix._memo)
    return foreign_source(name, matrix, reads_values)


def rows_here(call: Call, *sources: Source) -> list[CsrMatrix]:
    """Each source's rows where the backend computes. One that is given twice is handled once."""
    # Those on the host first: their faults are found before anything is launched.
    distinct = sorted(
        {id(source): source for source in sources}.values(), key=lambda s: s.values.device is not None
    )
    checked = {id(source): canonical(call, source) for source in distinct}
    moved = {key: map_rows(call.input, rows) for key, rows in checked.items()}
    return [moved[id(source)] for source in sources]


def transposed_rows(call: Call, source: Source, rows: CsrMatrix) -> CsrMatrix:
    """The transpose of a source's rows, which are here. A `Csr` that lies here keeps the pattern."""
    if source.memo is None or source.minor.device != call.device:
        return transpose(call, rows, source.shape[1])
    if (turned := source.memo.get("transposition")) is None:
        with call.scope():
            turned = transposition(call, rows, source.shape[1])
            turned = map_rows(lambda tensor: call.constant(tensor, call.device), turned)
        source.memo["transposition"] = turned
    return with_values_of(call, turned, rows.values)


def deliver_rows(
    call: Call, rows: CsrMatrix, shape: tuple[int, int], like: Source, is_new: bool = False
) -> Any:
    """Rows that are here, as a matrix of the same library as `like`: on the GPU if any operand is.

    With `is_new`, the arrays belong to nothing else, which spares the CPU backend a copy.
    """
    if is_new and call.backend == "cpu" and not call.result_on_device and like.library in ("csr", "scipy"):
        if like.library == "scipy":
            return foreign_matrix("scipy", shape, *(tensor.numpy() for tensor in tensors_of(rows)))
        return Csr._of(rows, shape)
    if like.library == "csr":
        return Csr.__new__(Csr)._hold(call, rows, shape, call.gpu.ordinal if call.result_on_device else None)
    call.library, call.result_on_device = (
        like.values.library,
        call.result_on_device and like.library != "scipy",
    )
    starts, columns = (copy_of(call, tensor, tensor.dtype) for tensor in (rows.starts, rows.columns))
    values = copy_of(call, rows.values, storable_type(like.library, rows.values.dtype))
    return foreign_matrix(like.library, shape, starts, columns, values)
