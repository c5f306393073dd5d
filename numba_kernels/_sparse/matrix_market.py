"""Matrix Market files. SciPy's reader would take 2,5 for 2, and some sizes end the process."""

import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from .._runtime import memory_of
from .._runtime.products import MAX_LENGTH
from .text import line_at, numbered_lines, pieces_of, shown, without_comments

BANNER = re.compile(r"\s*%{1,2}\s*matrixmarket\b(.*)", re.IGNORECASE)
_BYTES_PER_ROW = 24  # at the peak, even if it is empty
_NUMBERS = {"pattern": 0, "integer": 1, "unsigned-integer": 1, "real": 1, "double": 1, "complex": 2}
_MIRRORS = {"general": None, "symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conj}


def read_matrix_market(text: str, comments: tuple[str, ...], needs_values: bool) -> scipy.sparse.coo_array:
    """Values that are not needed are not read, and are 1."""
    banner: Any = BANNER.match(text)
    words, first = banner[1].lower().split()[:4], line_at(text, banner.end())
    choices: Any = ["matrix"], ["coordinate", "array"], _NUMBERS, _MIRRORS
    if len(words) < 4 or any(word not in known for word, known in zip(words, choices, strict=True)):
        expected = ", then ".join(" or ".join(known) for known in choices)
        raise ValueError(f"line {first}: the banner says {shown(banner[1])}; expected {expected}")
    is_array, mirror, comments = words[1] == "array", _MIRRORS[words[3]], ("%", *comments)
    size_line, sizes = _sizes(text, comments, first, is_array, mirror is not None)
    rows, cols = sizes[:2]
    below = int(mirror is np.negative)  # a skew-symmetric array has no diagonal
    count = (rows * (rows + 1 - 2 * below) // 2 if mirror else rows * cols) if is_array else sizes[2]

    numbers = _NUMBERS[words[2]] if needs_values or is_array else 0
    if is_array and not numbers:
        raise ValueError(
            f"line {first}: the banner says {shown(banner[1])}; expected an array to have values"
        )
    body = _Body(text, comments, size_line, 2 * (not is_array), numbers)
    table = body.table(count)
    values = table[:, -2] + 1j * table[:, -1] if numbers == 2 else table[:, -1] if numbers else np.ones(count)
    if is_array:
        col, row = np.triu_indices(rows, below) if mirror else np.divmod(np.arange(count), max(rows, 1))
        row, col, values = (each[values != 0] for each in (row, col, values))
    else:
        indices = table[:, :2]
        if (wrong := (indices < 1) | (indices > (rows, cols)) | (indices != np.rint(indices))).any():
            expected = f"a row from 1 to {rows} and a column from 1 to {cols}"
            raise body.error(int(wrong.any(1).argmax()), expected)
        row, col = indices.T.astype(np.int32) - 1
    if mirror:
        off = row != col
        row, col, values = np.r_[row, col[off]], np.r_[col, row[off]], np.r_[values, mirror(values[off])]
    return scipy.sparse.coo_array((values, (row, col)), (rows, cols))


def _sizes(text: str, comments: Any, skipped: int, is_array: bool, is_square: bool) -> tuple[int, list[int]]:
    """The size line's number, and its sizes."""
    number, line = next(numbered_lines(text, comments, skipped), (0, ""))
    if not number:
        raise ValueError(f"line {line_at(text, len(text) - 1)}: the file is cut off before the size line")
    found, wanted = (
        f"line {number}: the size line is {shown(line)}",
        ["rows", "columns", "entries"][: 3 - is_array],
    )
    if len(line.split()) != len(wanted) or not all(map(str.isdecimal, line.split())):
        raise ValueError(f"{found}; expected {', '.join(wanted)}")
    rows, cols, *_ = sizes = list(map(int, line.split()))
    if max(rows, cols) > MAX_LENGTH:
        raise ValueError(f"{found}; expected at most {MAX_LENGTH:,} along each axis")
    if is_square and rows != cols:
        raise ValueError(f"{found}; expected a square matrix, since the banner says that it is mirrored")
    if (needed := _BYTES_PER_ROW * rows) > memory_of(None):
        raise MemoryError(f"{found}; so many rows need {needed:,} bytes, more than memory holds")
    return number, sizes


class _Body:
    """The lines below the size line, each with so many indices and numbers."""

    def __init__(
        self, text: str, comments: tuple[str, ...], skipped: int, indices: int, numbers: int
    ) -> None:
        self._text, self._comments, self._skipped = text, comments, skipped
        self._width, self._columns = indices + numbers, None if numbers else (0, 1)
        self._expected = " and ".join(["a row, a column"] * bool(indices) + ["a number like 2.5e2"] * numbers)

    def table(self, count: int) -> np.ndarray:
        parts = [np.zeros((0, self._width))]
        for piece in pieces_of(self._text, self._skipped):
            try:
                parts.append(self._parsed(without_comments(piece, self._comments)))
            except ValueError:
                parts += self._line_by_line(sum(map(len, parts)))
                break
        if len(table := np.concatenate(parts)) > count:
            raise self.error(count, f"nothing more, since the size line promises {count:,} entries")
        if len(table) < count:
            found = f"after {len(table):,} of {count:,} entries"
            raise ValueError(f"line {line_at(self._text, len(self._text) - 1)}: the file is cut off {found}")
        return table

    def _parsed(self, piece: str) -> np.ndarray:
        lines = piece.replace("D", "e").replace("d", "e").split("\n")  # Fortran's exponent
        with warnings.catch_warnings(action="ignore"):  # that there are no lines
            table = np.loadtxt(lines, comments="%", usecols=self._columns, ndmin=2)
        return table.reshape(len(table), self._width)

    def _lines(self, first: int) -> Iterator[tuple[int, str]]:
        return itertools.islice(numbered_lines(self._text, self._comments, self._skipped), first, None)

    def _line_by_line(self, first: int) -> Iterator[np.ndarray]:
        for entry, (_, line) in enumerate(self._lines(first), first):
            try:
                yield self._parsed(line)
            except ValueError:
                raise self.error(entry, self._expected) from None

    def error(self, entry: int, expected: str) -> ValueError:
        number, line = next(self._lines(entry))
        return ValueError(f"line {number}: it is {shown(line)}; expected {expected}")
