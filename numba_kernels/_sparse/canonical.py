"""Checking a caller's matrix, and putting it in order: by SciPy on the host, by kernels on the GPU."""

from typing import Any

import numpy as np
import scipy.sparse

from .._dtypes import bool_, int32
from .._runtime import Call, Tensor, as_int32, maximum
from ..device._csr import CsrMatrix
from .assembly import assemble
from .config import IndexLayout
from .kernels.entries import BAD_STARTS, OUT_OF_RANGE, UNORDERED, Entries, entry_keys, inspect_entries
from .rows import rows_of_scipy
from .sources import Source


def canonical(call: Call, source: Source) -> CsrMatrix:
    """The source's rows, on the host or the GPU as it is. They may share its memory. Repeats add up."""
    if source.library == "csr":
        return CsrMatrix(as_int32(source.shape[0]), source.major, source.minor, source.values)
    return (by_scipy if source.values.device is None or call.device is None else by_kernels)(call, source)


def _refuse(source: Source, bad_starts: Any, out_of_range: Any) -> None:
    if bad_starts:
        expected = f"it to rise from 0 to the number of entries, {source.values.size}"
        raise ValueError(f"{source.name} has a damaged index pointer; expected {expected}")
    if out_of_range:
        raise ValueError(f"{source.name} has an index outside its shape {source.shape}")


def _checked_on_host(call: Call, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """`major` and `minor`. SciPy's own routines trust the indices, and would write out of bounds."""
    major, minor = call.to_host(source.major), call.to_host(source.minor)
    lengths = source.shape[::-1] if source.layout == "csc" else source.shape

    def outside(indices: np.ndarray, length: int) -> bool:
        return bool(indices.size and (indices.min() < 0 or indices.max() >= length))

    if source.layout == "coo":
        _refuse(source, False, outside(major, lengths[0]) or outside(minor, lengths[1]))
        return major, minor
    bad_starts = major[0] != 0 or major[-1] > len(minor) or (major[1:] < major[:-1]).any()
    _refuse(source, bad_starts, outside(minor[: major[-1]], lengths[1]))
    return major, minor[: major[-1]]


def by_scipy(call: Call, source: Source) -> CsrMatrix:
    major, minor = _checked_on_host(call, source)
    values = call.to_host(source.values)[: len(minor)]
    if source.layout == "coo":
        matrix = scipy.sparse.csr_array((values, (major, minor)), shape=source.shape)
    else:
        kind = scipy.sparse.csr_array if source.layout == "csr" else scipy.sparse.csc_array
        matrix = kind((values, minor, major), shape=source.shape).tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return rows_of_scipy(matrix)


def _entries(call: Call, source: Source, major: Tensor, minor: Tensor) -> Entries:
    layout = IndexLayout(source.layout != "coo", source.layout == "csc")
    major, minor = (call.packed(call.input(tensor), tensor.dtype) for tensor in (major, minor))
    return Entries(layout, major, minor, np.int32(minor.size), np.int32(source.shape[layout.by_columns]))


def inspect(call: Call, findings: Tensor, entries: Entries, minors: int, minds_order: bool) -> None:
    """Start the check. `findings` has three zeros."""
    threads = maximum(entries.minor.size, entries.major.size)
    call.each(inspect_entries, threads, findings, entries, as_int32(minors), np.int32(minds_order))


def refuse_findings(source: Source, findings: np.ndarray) -> None:
    _refuse(source, findings[BAD_STARTS], findings[OUT_OF_RANGE])


def _inspect(call: Call, source: Source, entries: Entries, minds_order: bool) -> bool:
    """Refuse a damaged matrix. If the caller `minds_order`, say whether this one is canonical CSR."""
    findings = call.zeros(3, bool_)
    inspect(call, findings, entries, source.shape[not entries.layout.by_columns], minds_order)
    refuse_findings(source, found := call.to_host(findings))
    return minds_order and source.layout == "csr" and not found[UNORDERED]


def _is_checked_by_kernels(call: Call, source: Source) -> bool:
    return source.library != "csr" and source.minor.device is not None and call.device is not None


def unchecked_entries(call: Call, source: Source) -> Entries:
    """The source's indices where the backend computes. Those of a GPU have yet to be inspected."""
    if source.library == "csr" or _is_checked_by_kernels(call, source):
        return _entries(call, source, source.major, source.minor)
    major, minor = (Tensor.of(array.astype(np.int32, copy=False)) for array in _checked_on_host(call, source))
    return _entries(call, source, major, minor)


def checked_entries(call: Call, source: Source) -> Entries:
    """The source's indices where the backend computes, checked but not put in order."""
    entries = unchecked_entries(call, source)
    if _is_checked_by_kernels(call, source):
        _inspect(call, source, entries, minds_order=False)
    return entries


def by_kernels(call: Call, source: Source) -> CsrMatrix:
    entries = _entries(call, source, source.major, source.minor)
    values = call.packed(call.input(source.values), source.values.dtype)
    if _inspect(call, source, entries, minds_order=True):
        return CsrMatrix(
            entries.majors, call.packed(entries.major, int32), call.packed(entries.minor, int32), values
        )
    shape = source.shape[0], 1 if source.layout == "csc" else source.shape[1]
    return assemble(call, shape, lambda keys: call.each(entry_keys, keys.size, keys, entries), values)
