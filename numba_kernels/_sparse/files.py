"""Reading graphs and matrices from files."""

import codecs
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse

from .edge_lists import read_edges
from .labels import is_new
from .matrix_market import BANNER, read_matrix_market
from .text import text_of


def read_graph(
    path: str | os.PathLike[str],
    *,
    header: bool | str = "auto",
    columns: tuple[int | str, int | str] = (0, 1),
    weight: int | str | None = None,
    directed: bool = False,
    return_labels: bool = False,
    comments: str | Iterable[str] | None = None,
    encoding: str | None = None,
) -> Any:
    """A graph's adjacency matrix, as a float64 `csr_array`, from a Matrix Market file or an edge list.

    Parameters
    ----------
    path : file, plain or gzipped
        An edge list has fields parted by tabs, semicolons, commas, bars or spaces. Its vertices are the
        labels that occur in it, sorted, as numbers if all are integers.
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
    comments : the prefixes of lines to skip; () for none
        By default `#`, `%` and `//`, and then a skipped line that may be an edge is refused.
    encoding : the name of the text's encoding
        By default UTF-8, or UTF-16 if the file says so by a byte-order mark.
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
    prefixes = None if comments is None else _prefixes(comments)
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ValueError(f"encoding is {encoding!r}; expected the name of one, such as 'latin-1'") from None
    with _blamed_on(path):
        if BANNER.match(text := text_of(path, encoding)):
            labels, ends, values = _matrix_edges(text, fields, prefixes or ())
        else:
            labels, ends, values = read_edges(text, header, fields, prefixes)
    graph = _adjacency(len(labels), directed, ends, values)
    return (
        (graph, np.arange(1, len(labels) + 1) if isinstance(labels, range) else labels)
        if return_labels
        else graph
    )


def read_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """A Matrix Market file's matrix, of any shape, with its values; or else an edge list's graph."""
    with _blamed_on(path):
        if BANNER.match(text := text_of(path, None)):
            return read_matrix_market(text, (), needs_values=True).tocsr()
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


def _prefixes(comments: Any) -> tuple[str, ...]:
    prefixes = tuple(comments) if isinstance(comments, tuple | list | set) else (comments,)
    if not all(isinstance(prefix, str) and prefix.strip() for prefix in prefixes):
        raise ValueError(f"comments is {comments!r}; expected prefixes such as ('#', '%'), or () for none")
    return prefixes


def _matrix_edges(text: str, fields: list[int | str], comments: tuple[str, ...]) -> tuple[Any, ...]:
    if fields[:2] not in ([0, 1], [1, 0]) or fields[2:] not in ([], [2]):
        raise ValueError(
            f"columns and weight are {fields}; Matrix Market has the ends in 0 and 1, the value in 2"
        )
    matrix = read_matrix_market(text, comments, needs_values=len(fields) == 3)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"the matrix has shape {matrix.shape}; expected a square one for a graph")
    ends = matrix.coords if fields[0] == 0 else matrix.coords[::-1]
    return range(matrix.shape[0]), np.stack(ends, axis=1), matrix.data if fields[2:] else None


def _adjacency(count: int, directed: bool, ends: np.ndarray, values: Any) -> scipy.sparse.csr_array:
    """A key is a row's bits and then a column's. An edge's mirror comes next, so both keep the same value."""
    bits, sides = max(count - 1, 0).bit_length(), 1 if directed else 2
    keys = np.left_shift(ends[:, :sides], bits, dtype=np.int64)
    for side in range(sides):
        keys[:, side] |= ends[:, 1 - side]
    if values is None:
        (keys := keys.ravel()).sort()
        values = np.ones(len(keys := keys[is_new(keys)]))
    else:
        keys, firsts = np.unique(keys.ravel(), return_index=True)
        values = values[firsts // sides].astype(np.result_type(values, np.float64))
    starts = np.searchsorted(keys, np.arange(count + 1) << bits)
    keys &= 2**bits - 1
    arrays = values, keys.astype(np.int32), starts.astype(np.int32 if len(keys) < 2**31 else np.int64)
    graph = scipy.sparse.csr_array(arrays, shape=(count, count))
    graph.has_canonical_format = True
    return graph
