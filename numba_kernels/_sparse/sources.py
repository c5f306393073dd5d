"""Other libraries' sparse matrices: taking them in, and making results of their kind."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from .. import _dtypes
from .._runtime import Tensor, check_lengths, view


@dataclass
class Source:
    """A caller's matrix, not yet checked.

    `major` has the start of each row ("csr") or column ("csc"), or the row of each entry ("coo").
    `minor` has each entry's other index.
    """

    name: str
    library: str  # "scipy", "cupy", "torch", or "csr" for our own container, which needs no check
    layout: str
    shape: tuple[int, int]
    major: Tensor
    minor: Tensor
    values: Tensor
    memo: dict[str, Any] | None = None  # a `Csr`'s, for what follows from its pattern

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.major, self.minor


def _arrays(name: str, matrix: Any) -> tuple[str, str, Any, Any, Any]:
    if not is_sparse(matrix):
        expected = "a sparse matrix of SciPy, CuPy or PyTorch, or a Csr"
        raise TypeError(f"{name} is a {type(matrix).__name__}; expected {expected}")
    if (torch := sys.modules.get("torch")) and isinstance(matrix, torch.Tensor):
        if matrix.layout == torch.sparse_csr:
            return "torch", "csr", matrix.crow_indices(), matrix.col_indices(), matrix.values()
        if matrix.layout == torch.sparse_csc:
            return "torch", "csc", matrix.ccol_indices(), matrix.row_indices(), matrix.values()
        entries = matrix.to_sparse_coo()
        # Only the private accessors take a tensor with repeats, and they hide a wish for a gradient.
        values = entries._values().detach().requires_grad_(matrix.requires_grad)
        return "torch", "coo", entries._indices()[0], entries._indices()[-1], values
    library = "scipy" if scipy.sparse.issparse(matrix) else "cupy"
    if matrix.format in ("csr", "csc"):
        return library, matrix.format, matrix.indptr, matrix.indices, matrix.data
    entries = matrix.tocoo()
    return library, "coo", entries.row, entries.col, entries.data


def foreign_source(name: str, matrix: Any, reads_values: bool) -> Source:
    if len(shape := tuple(getattr(matrix, "shape", (0, 0)))) != 2:
        raise ValueError(f"{name} has shape {shape}; expected a sparse matrix with two axes")
    library, layout, *arrays = _arrays(name, matrix)
    if not reads_values:  # so they may be of any type, or need a gradient
        arrays[2] = arrays[1]
    major, minor, values = (view(name, array) for array in arrays)
    check_lengths(**{name: shape, f"{name}'s array of values": values.shape})
    if values.dtype in _dtypes.NARROW_FLOATS:
        raise TypeError(f"{name} is {values.dtype}; expected bool, integers, float32, float64 or complex")
    majors = {"csr": shape[0] + 1, "csc": shape[1] + 1, "coo": values.size}[layout]
    if (major.shape, minor.shape, values.ndim) != ((majors,), values.shape, 1):
        found = f"index arrays of shapes {major.shape} and {minor.shape} and values of shape {values.shape}"
        raise ValueError(f"{name} has {found}; expected ({majors},) and twice one length")
    if major.dtype.kind not in "iu" or minor.dtype.kind not in "iu":
        raise TypeError(f"{name} has indices of {major.dtype} and {minor.dtype}; expected integers")
    return Source(name, library, layout, (int(shape[0]), int(shape[1])), major, minor, values)


def check_storable(dtype: np.dtype) -> None:
    if dtype in _dtypes.NARROW_FLOATS:
        raise TypeError(f"out_dtype is {dtype}; expected a wider type, which a CSR matrix can hold")


def is_sparse(matrix: Any) -> bool:
    """Whether it is a sparse matrix of SciPy, CuPy or PyTorch."""
    torch, cupy_sparse = sys.modules.get("torch"), sys.modules.get("cupyx.scipy.sparse")
    if torch and isinstance(matrix, torch.Tensor):
        return bool(matrix.layout != torch.strided)
    return bool(scipy.sparse.issparse(matrix) or (cupy_sparse and cupy_sparse.issparse(matrix)))


def storable_type(library: str, dtype: np.dtype) -> np.dtype:
    """CuPy's sparse matrices hold no integers."""
    return _dtypes.float64 if library == "cupy" and dtype.kind in "iu" else dtype


def foreign_matrix(library: str, shape: tuple[int, int], starts: Any, columns: Any, values: Any) -> Any:
    """A CSR matrix from that library's dense arrays."""
    if library == "torch":
        return sys.modules["torch"].sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)
    kind = scipy.sparse.csr_array if library == "scipy" else sys.modules["cupyx.scipy.sparse"].csr_matrix
    matrix = kind((values, columns, starts), shape=shape)
    matrix.has_canonical_format = True
    return matrix
