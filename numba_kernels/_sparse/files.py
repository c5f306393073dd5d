"""Reading graphs and matrices from files."""

import gzip
import io
import operator
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._runtime.products import MAX_LENGTH
from .edge_lists import read_edges

_BANNER = re.compile(r"\s*%{1,2}\s*matrixmarket\b", re.IGNORECASE)


def read_graph(
    path: str | os.PathLike[str],
    *,
    header: bool | str = "auto",
    columns: tuple[int | str, int | str] = (0, 1),
    weight: int | str | None = None,
    directed: bool = False,
    return_labels: bool = False,
) -> Any:
    """A graph's adjacency matrix, as a float64 `csr_array`, from a Matrix Market file or an edge list.

    Parameters
    ----------
    path : file, plain or gzipped, in UTF-8
        An edge list has fields parted by tabs, semicolons, commas or spaces; `#` and `%` start comment
        lines. Its vertices are the labels that occur in it, sorted, as numbers if all are integers.
    header : True, False or "auto"
        "auto" takes the first row for a header if it is text above numbers, or has the usual column names.
    columns : the two fields that hold an edge's ends, by position or by their names in the header
    weight : the field that holds the value; by default every value is 1. In Matrix Market it is 2.
        A repeated edge keeps its first value.
    directed : bool
        If False, every edge is stored in both directions.
    return_labels : bool
        Also return each vertex's label as the file has it; Matrix Market counts from 1.
    """
    if not isinstance(header, bool) and header != "auto":
        raise ValueError(f"header is {header!r}; expected True, False or 'auto'")
    if not isinstance(columns, tuple | list) or len(columns) != 2:
        raise ValueError(f"columns is {columns!r}; expected two positions or names")
    fields = [_field("columns", column) for column in columns] + (
        [] if weight is None else [_field("weight", weight)]
    )
    try:
        text = _text_of(path)
        labels, *edges = (
            _matrix_edges(text, fields) if _BANNER.match(text) else read_edges(text, header, fields)
        )
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    graph = _adjacency(len(labels), directed, *edges)
    return (graph, labels) if return_labels else graph


def read_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """A Matrix Market file's matrix, of any shape, with its values; or else an edge list's graph."""
    try:
        if _BANNER.match(text := _text_of(path)):
            return _matrix_market(text).tocsr()
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return read_graph(path)


def _field(name: str, field: Any) -> int | str:
    if isinstance(field, str):
        return field
    if isinstance(field, bool) or not hasattr(field, "__index__") or field < 0:
        raise ValueError(f"{name} holds {field!r}; expected a field's position, from 0, or its name")
    return operator.index(field)


def _text_of(path: str | os.PathLike[str]) -> str:
    data = Path(path).read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"the gzip data is cut off or damaged ({error})") from None
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes; expected UTF-8 text")
    return text


def _matrix_market(text: str) -> scipy.sparse.coo_array:
    import scipy.io  # slow to import

    banner, _, body = text[_BANNER.match(text).end() :].lower().partition("\n")  # type: ignore[union-attr]
    size_line = re.search(r"^[ \t]*[^%\s].*", body, re.MULTILINE)
    if size_line is None:
        raise ValueError("it is cut off before the size line")
    sizes, wanted = size_line[0].split(), ["rows", "columns", "entries"][: 3 if "coordinate" in banner else 2]
    if len(sizes) != len(wanted) or not all(size.isdecimal() for size in sizes):
        line = body.count("\n", 0, size_line.start()) + 2
        raise ValueError(
            f"line {line}: the size line is {size_line[0].strip()!r}; expected {', '.join(wanted)}"
        )
    rows, cols, *entries = map(int, sizes)
    if max(rows, cols) > MAX_LENGTH:
        raise ValueError(f"its shape is {rows} x {cols}; expected at most {MAX_LENGTH:,} along each axis")
    if (entries[0] if entries else rows * cols // 4) > len(body):  # before SciPy makes room for them
        raise ValueError(
            f"it is cut off: the size line, {' '.join(sizes)}, promises more entries than it has"
        )
    try:
        matrix = scipy.io.mmread(io.BytesIO(f"%%MatrixMarket{banner}\n{body}\n".encode()), spmatrix=False)
    except (OverflowError, ValueError) as error:
        raise ValueError(f"it is not valid Matrix Market: {error}") from None
    return scipy.sparse.coo_array(matrix)


def _matrix_edges(text: str, fields: list[int | str]) -> tuple[np.ndarray, ...]:
    if fields[:2] not in ([0, 1], [1, 0]) or fields[2:] not in ([], [2]):
        raise ValueError(
            f"columns and weight are {fields}; Matrix Market has the ends in 0 and 1, the value in 2"
        )
    matrix = _matrix_market(text)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"the matrix has shape {matrix.shape}; expected a square one for a graph")
    ends = matrix.coords if fields[0] == 0 else matrix.coords[::-1]
    return np.arange(1, matrix.shape[0] + 1), *ends, matrix.data if fields[2:] else np.ones(matrix.nnz)


def _adjacency(
    count: int, directed: bool, u: np.ndarray, v: np.ndarray, values: np.ndarray
) -> scipy.sparse.csr_array:
    if not directed:
        u, v = np.minimum(u, v), np.maximum(u, v)
    _, first = np.unique(u.astype(np.int64) << 32 | v, return_index=True)
    u, v, values = u[first], v[first], values[first].astype(np.result_type(values, np.float64))
    if not directed:
        mirror = u != v
        u, v, values = np.r_[u, v[mirror]], np.r_[v, u[mirror]], np.r_[values, values[mirror]]
    return scipy.sparse.csr_array((values, (u.astype(np.int32), v.astype(np.int32))), shape=(count, count))
