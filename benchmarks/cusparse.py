"""cuSPARSE's products, through ctypes: PyTorch and CuPy offer no Blocked-ELL, and no choice of algorithm."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
_INDEX_32, _COLUMN_MAJOR, _ROW_MAJOR, _BLOCKED_ELL_ALGORITHM = 2, 1, 2, 13
CSR_ALGORITHMS = {1: 4, 2: 6, 3: 12}
VECTOR_ALGORITHMS = {1: 2, 2: 3}


@cache
def _library() -> Any:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cusparse{name}")(*args):
        raise RuntimeError(f"cusparse{name} returned status {status}")


def _create(name: str, *args: Any) -> c_void_p:
    _call(f"Create{name}", byref(made := c_void_p()), *args)
    return made


_handle = cache(lambda: _create(""))


def _dense(x: Any) -> c_void_p:
    order, leading = (_ROW_MAJOR, x.stride(0)) if x.is_contiguous() else (_COLUMN_MAJOR, x.stride(1))
    return _create(
        "DnMat", *map(c_int64, (*x.shape, leading)), c_void_p(x.data_ptr()), _TYPES[x.dtype], order
    )


def blocked_ell(values: Any, columns: Any, size: int, b: Any, row_major: bool) -> Callable[[], Any]:
    """A function that forms the product, with B and the result in the given order."""
    lengths = map(c_int64, (len(values), len(b), size, values.shape[1]))
    pointers = c_void_p(columns.data_ptr()), c_void_p(values.data_ptr())
    a = _create("BlockedEll", *lengths, *pointers, _INDEX_32, 0, _TYPES[values.dtype])
    return _product(a, (values, columns), len(values), b, _BLOCKED_ELL_ALGORITHM, row_major)


def _csr(arrays: list[Any], b: Any) -> c_void_p:
    lengths = map(c_int64, (len(arrays[0]) - 1, len(b), len(arrays[1])))
    pointers = (c_void_p(array.data_ptr()) for array in arrays)
    return _create("Csr", *lengths, *pointers, _INDEX_32, _INDEX_32, 0, _TYPES[b.dtype])


def csr(arrays: list[Any], b: Any, algorithm: int, row_major: bool) -> Callable[[], Any]:
    """Likewise, for the starts, the int32 columns and the values."""
    return _product(_csr(arrays, b), arrays, len(arrays[0]) - 1, b, CSR_ALGORITHMS[algorithm], row_major)


def csr_times_vector(arrays: list[Any], b: Any, algorithm: int) -> Callable[[], Any]:
    """By SpMV, for one contiguous column of float64."""
    out, kind = b.new_empty(len(arrays[0]) - 1), _TYPES[torch.float64]
    x, y = (_create("DnVec", c_int64(len(v)), c_void_p(v.data_ptr()), kind) for v in (b, out))
    one, zero = byref(ctypes.c_double(1)), byref(ctypes.c_double(0))
    args = _handle(), 0, one, _csr(arrays, b), x, zero, y, kind, c_int(VECTOR_ALGORITHMS[algorithm])
    return _prepared("SpMV", args, out, (arrays, b), preprocesses=True)


def _product(
    a: c_void_p, arrays: Any, rows: int, b: Any, algorithm: int, row_major: bool
) -> Callable[[], Any]:
    out = b.new_empty(rows, b.shape[1]) if row_major else b.new_empty(b.shape[1], rows).T
    b = b.contiguous() if row_major else b.T.contiguous().T
    scalar, compute = (ctypes.c_double, 1) if b.dtype == torch.float64 else (ctypes.c_float, 0)
    args = (
        _handle(),
        0,
        0,
        byref(scalar(1)),
        a,
        _dense(b),
        byref(scalar(0)),
        _dense(out),
        compute,
        c_int(algorithm),
    )
    return _prepared("SpMM", args, out, (arrays, b), algorithm != _BLOCKED_ELL_ALGORITHM)


def _prepared(name: str, args: Any, out: Any, operands: Any, preprocesses: bool) -> Callable[[], Any]:
    _call(f"{name}_bufferSize", *args, byref(nbytes := c_size_t()))
    scratch = torch.empty(nbytes.value + 16, dtype=torch.uint8, device="cuda")
    if preprocesses:
        _call(f"{name}_preprocess", *args, c_void_p(scratch.data_ptr()))  # a one-off, like our own conversion

    def product(in_use: Any = operands) -> Any:
        _call(name, *args, c_void_p(scratch.data_ptr()))
        return out

    return product


def _csr_of(arrays: list[Any], cols: int) -> c_void_p:
    lengths = map(c_int64, (len(arrays[0]) - 1, cols, len(arrays[1])))
    pointers = (c_void_p(array.data_ptr()) for array in arrays)
    return _create("Csr", *lengths, *pointers, _INDEX_32, _INDEX_32, 0, _TYPES[arrays[2].dtype])


def _preprocessed(name: str, args: tuple[Any, ...], out: Any, operands: Any) -> Callable[[], Any]:
    _call(f"{name}_bufferSize", *args, byref(nbytes := c_size_t()))
    scratch = torch.empty(nbytes.value + 16, dtype=torch.uint8, device="cuda")
    _call(f"{name}_preprocess", *args, c_void_p(scratch.data_ptr()))

    def product(in_use: Any = operands) -> Any:
        _call(name, *args, c_void_p(scratch.data_ptr()))
        return out

    return product


def csr_vector(arrays: list[Any], x: Any, algorithm: int) -> Callable[[], Any]:
    """A float32 matrix times a vector, by algorithm 1 or 2."""
    out, one, zero = x.new_empty(len(arrays[0]) - 1), byref(ctypes.c_float(1)), byref(ctypes.c_float(0))
    source, target = (_create("DnVec", c_int64(len(v)), c_void_p(v.data_ptr()), 0) for v in (x, out))
    args = _handle(), 0, one, _csr_of(arrays, len(x)), source, zero, target, 0, c_int(algorithm + 1)
    return _preprocessed("SpMV", args, out, (arrays, x))


def sampled(arrays: list[Any], x: Any, y: Any) -> Callable[[], Any]:
    """The values of x @ y.T at a matrix's entries, in float32."""
    out, one, zero = torch.zeros_like(arrays[2]), byref(ctypes.c_float(1)), byref(ctypes.c_float(0))
    args = _handle(), 0, 1, one, _dense(x), _dense(y), zero, _csr_of([*arrays[:2], out], len(y)), 0, 0
    return _preprocessed("SDDMM", args, out, (arrays, x, y))
