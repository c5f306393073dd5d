"""Reading graphs and matrices from files."""

import codecs
import gzip
import io
import operator
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._runtime import memory_of
from .._runtime.products import MAX_LENGTH
from .edge_lists import read_edges
from .host_sorting import sort_on_host

_BANNER = re.compile(rb"\s*%{1,2}\s*matrixmarket\b", re.IGNORECASE)
_BYTES_PER_ROW = 24  # at the peak, even if it is empty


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
    path : file, plain or gzipped, in UTF-8, or in UTF-16 with a byte-order mark
        An edge list has fields parted by tabs, semicolons, commas or spaces; `#` and `%` start comment
        lines. Its vertices are the labels that occur in it, sorted, as numbers if all are integers.
    header : True, False or "auto"
        "auto" takes a first row for a header if it is text above numbers, or has the usual column names. It
        skips titles, and refuses a row that may or may not be an edge. True and False make no guesses.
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
    if fields[0] == fields[1]:
        raise ValueError(f"columns is {columns!r}; expected two different fields")
    with _blamed_on(path):
        data = _content_of(path)
        labels, ends, values = (
            _matrix_edges(data, fields) if _BANNER.match(data) else read_edges(data, header, fields)
        )
    graph = _adjacency(len(labels), directed, ends, values)
    return (
        (graph, np.arange(1, len(labels) + 1) if isinstance(labels, range) else labels)
        if return_labels
        else graph
    )


def read_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """A Matrix Market file's matrix, of any shape, with its values; or else an edge list's graph."""
    with _blamed_on(path):
        if _BANNER.match(data := _content_of(path)):
            return _matrix_market(data).tocsr()
    return read_graph(path)


@contextmanager
def _blamed_on(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError) as error:
        raise (MemoryError if isinstance(error, MemoryError) else ValueError)(
            f"{os.fspath(path)}: {error}"
        ) from None


def _field(name: str, field: Any) -> int | str:
    if isinstance(field, str):
        return field
    if isinstance(field, bool) or not hasattr(field, "__index__") or field < 0:
        raise ValueError(f"{name} holds {field!r}; expected a field's position, from 0, or its name")
    return operator.index(field)


def _content_of(path: str | os.PathLike[str]) -> bytes:
    """As UTF-8 with no mark, in lines that all end in a line feed."""
    data = Path(path).read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"the gzip data is cut off or damaged ({error})") from None
    try:
        if not data.isascii():
            data = data.decode(
                "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            ).encode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: it is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (place := data.find(b"\0")) >= 0:
        line = data.count(b"\n", 0, place) + 1
        raise ValueError(f"line {line}: it holds NUL bytes; expected UTF-8 text")
    return data if data.endswith(b"\n") else data + b"\n"


def _matrix_market(data: bytes) -> scipy.sparse.coo_array:
    import scipy.io  # slow to import

    banner, _, body = _BANNER.sub(b"", data, 1).lower().partition(b"\n")
    size_line = re.search(rb"^[ \t]*[^%\s].*", body, re.MULTILINE)
    if size_line is None:
        raise ValueError("it is cut off before the size line")
    sizes, wanted = (
        size_line[0].split(),
        ["rows", "columns", "entries"][: 3 if b"coordinate" in banner else 2],
    )
    line = body.count(b"\n", 0, size_line.start()) + 2
    found = f"line {line}: the size line is {size_line[0].strip().decode()[:80]!r}"
    if len(sizes) != len(wanted) or not all(size.isdigit() for size in sizes):
        raise ValueError(f"{found}; expected {', '.join(wanted)}")
    rows, cols, *entries = map(int, sizes)
    if max(rows, cols) > MAX_LENGTH:
        raise ValueError(f"{found}; expected at most {MAX_LENGTH:,} along each axis")
    if (entries[0] if entries else rows * cols // 4) > len(body):  # before SciPy makes room for them
        raise ValueError(f"{found}, which promises more entries than there are; the file is cut off")
    if (needed := _BYTES_PER_ROW * rows) > memory_of(None):
        raise MemoryError(f"{found}; so many rows need {needed:,} bytes, more than memory holds")
    try:
        matrix = scipy.io.mmread(io.BytesIO(b"%%MatrixMarket" + banner + b"\n" + body), spmatrix=False)
    except (OverflowError, ValueError) as error:
        last = (
            f"line {len(data.splitlines())}: the file is cut off there" if "Truncated" in str(error) else ""
        )
        raise ValueError(f"{last or 'it is not valid Matrix Market'}: {error}") from None
    return scipy.sparse.coo_array(matrix)


def _matrix_edges(data: bytes, fields: list[int | str]) -> tuple[Any, ...]:
    if fields[:2] not in ([0, 1], [1, 0]) or fields[2:] not in ([], [2]):
        raise ValueError(
            f"columns and weight are {fields}; Matrix Market has the ends in 0 and 1, the value in 2"
        )
    matrix = _matrix_market(data)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"the matrix has shape {matrix.shape}; expected a square one for a graph")
    ends = matrix.coords if fields[0] == 0 else matrix.coords[::-1]
    return range(matrix.shape[0]), np.stack(ends, axis=1), matrix.data if fields[2:] else None


def _adjacency(
    count: int, directed: bool, ends: np.ndarray, values: np.ndarray | None
) -> scipy.sparse.csr_array:
    """A key is a row's bits and then a column's. An edge's mirror comes next, so both keep the same value."""
    bits, sides = max(count - 1, 0).bit_length(), 1 if directed else 2
    keys = np.left_shift(ends[:, :sides], bits, dtype=np.int64)
    for side in range(sides):
        keys[:, side] |= ends[:, 1 - side]
    keys, origins = sort_on_host(keys.ravel(), 2 * bits, values is not None)
    keys = keys[is_first := np.r_[True, keys[1:] != keys[:-1]][: len(keys)]]
    if values is None:
        values = np.ones(len(keys))
    else:
        values = values[origins[is_first] // sides].astype(np.result_type(values, np.float64))
    starts = np.searchsorted(keys, np.arange(count + 1) << bits).astype(
        np.int32 if len(keys) < 2**31 else np.int64
    )
    keys &= 2**bits - 1
    graph = scipy.sparse.csr_array((values, keys.astype(np.int32), starts), shape=(count, count))
    graph.has_canonical_format = True
    return graph
