"""The CSR container, and the way in and out for every sparse argument and result."""

from typing import Any

import numpy as np
import scipy.sparse

from .._runtime import Call, copy_of
from ..device._csr import CsrMatrix
from .canonical import canonical
from .rows import map_rows, scipy_of_rows, tensors_of
from .sources import Source, foreign_matrix, foreign_source, storable_type


class Csr:
    """A checked matrix with sorted rows and no repeats, which can stay on the GPU between calls.

    `Csr(matrix)` copies a sparse matrix of SciPy, CuPy or PyTorch, and leaves it on the host or the GPU.
    Repeated entries add up, and stored zeros stay. It cannot be changed.
    """

    def __init__(self, matrix: Any) -> None:
        source = source_of("matrix", matrix)
        with Call(None, *source.tensors) as call:
            self._hold(call, canonical(call, source), source.shape, source.values.device)
            call.wait()

    def _hold(self, call: Call, rows: CsrMatrix, shape: tuple[int, int], device: int | None) -> "Csr":
        self._rows, self._shape = map_rows(lambda tensor: call.lasting(tensor, device), rows), shape
        return self

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Csr":
        """From any SciPy format, array or matrix class."""
        return cls(matrix)

    def to_device(self) -> "Csr":
        """The matrix on the GPU. On a backend other than "cuda", a copy on the host."""
        with Call(None, *tensors_of(self._rows)) as call:
            moved = Csr.__new__(Csr)._hold(call, self._rows, self._shape, call.device)
            call.wait()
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Csr, (self.to_scipy(),)

    def __repr__(self) -> str:
        place = "host" if self._rows.values.device is None else f"GPU {self._rows.values.device}"
        return (
            f"<Csr {self._shape[0]} x {self._shape[1]} of {self.dtype}, {self.nnz} entries, on the {place}>"
        )


def source_of(name: str, matrix: Any, reads_values: bool = True) -> Source:
    """The caller's sparse argument `name`."""
    if isinstance(matrix, Csr):
        return Source(name, "csr", "csr", matrix.shape, *tensors_of(matrix._rows))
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


def deliver_rows(call: Call, rows: CsrMatrix, shape: tuple[int, int], like: Source) -> Any:
    """Rows that are here, as a matrix of the same library and device as `like`."""
    if like.library == "csr":
        return Csr.__new__(Csr)._hold(call, rows, shape, like.values.device)
    starts, columns = (copy_of(call, tensor, tensor.dtype) for tensor in (rows.starts, rows.columns))
    values = copy_of(call, rows.values, storable_type(like.library, rows.values.dtype))
    return foreign_matrix(like.library, shape, starts, columns, values)
