"""Edge lists: one edge to a line."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np

_USUAL_NAME = re.compile(
    r"(source|src|target|dst|dest|destination|from|to)(.?node)?(.?id)?|(node|id|vertex).?[12ab]"
)
_INTEGER = re.compile(r"[+-]?[0-9]+(\.0*)?")  # spreadsheets and pandas write 7 as 7.0
_SAMPLE = 20  # rows from which the delimiter and the header are judged


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold data, with their numbers. A spreadsheet writes an empty row as bare delimiters."""
    for number, line in enumerate(io.StringIO(text), 1):
        if line.strip(" \t\n,;") and line.lstrip()[0] not in "#%":
            yield number, line.rstrip("\n")


def _split(number: int, line: str, delimiter: str | None) -> list[str]:
    if '"' not in line:
        return [field.strip() for field in line.split(delimiter)]
    line = line if delimiter else line.strip().replace("\t", " ")
    try:
        return [
            f.strip()
            for f in next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True, strict=True))
        ]
    except csv.Error as error:
        raise ValueError(f"line {number}: its quotes do not match ({error})") from None


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _delimiter(lines: list[str]) -> str | None:
    """None stands for any run of blanks."""
    bare = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines[1:] or lines]
    if all(_is_number(field) for line in bare for field in line.split()):
        return None
    return next((mark for mark in "\t;," if 2 * sum(mark in line for line in bare) > len(bare)), None)


def _is_header(first: list[str], later: list[list[str]], fields: list[int | str]) -> bool:
    positions = [field for field in fields if isinstance(field, int)]
    if len(positions) < len(fields):
        return True
    ends = [first[position] for position in positions[:2] if position < len(first)]
    if len(ends) == 2 and all(_USUAL_NAME.fullmatch(end.lower()) for end in ends):
        return True
    numeric = [p for p in positions if later and all(p < len(row) and _is_number(row[p]) for row in later)]
    return (
        bool(numeric)
        and not any(_is_number(first[p]) for p in numeric if p < len(first))
        and (len(ends) == 2 or not any(map(_is_number, ends)))
    )


def read_edges(text: str, header: bool | str, fields: list[int | str]) -> tuple[np.ndarray, ...]:
    """The sorted labels, and each line's two vertices and value. `fields` are the ends and the weight."""
    sample = list(itertools.islice(_lines(text), _SAMPLE))
    delimiter = _delimiter([line for _, line in sample])
    rows = [_split(*numbered, delimiter) for numbered in sample]
    has_header = bool(rows) and (_is_header(rows[0], rows[1:], fields) if header == "auto" else header)
    names, skipped = (rows[0], sample[0][0]) if has_header else ([], 0)
    for field in fields:
        if isinstance(field, str) and field not in names:
            raise ValueError(
                f"it has no column {field!r}; " + (f"the header has {names}" if names else "it has no header")
            )
    positions = [names.index(field) if isinstance(field, str) else field for field in fields]

    ends, values = None, None
    if len(sample) == _SAMPLE:
        ends, values = _read_numbers(text, skipped, delimiter, positions)
    if ends is None:
        ends, values = _read_any(text, skipped, delimiter, positions)
    labels, vertices = np.unique(ends, return_inverse=True)
    return labels, *vertices.reshape(-1, 2).T, np.ones(len(ends)) if values is None else values


def _read_numbers(
    text: str, skipped: int, delimiter: str | None, positions: list[int]
) -> tuple[np.ndarray | None, ...]:
    """The quick way, for integer labels. What it cannot read is left to `_read_any`, which can say why."""
    record = np.dtype([("ends", np.int64, 2), ("value", np.float64)][: len(positions) - 1])
    try:
        table = np.loadtxt(
            io.StringIO(text), record, delimiter=delimiter, skiprows=skipped, usecols=positions, quotechar='"'
        )
    except ValueError:
        return None, None
    return table["ends"], table["value"] if positions[2:] else None


def _read_any(
    text: str, skipped: int, delimiter: str | None, positions: list[int]
) -> tuple[np.ndarray, np.ndarray | None]:
    ends: list[str] = []
    values, first_text = [], None
    for number, line in _lines(text):
        if number <= skipped:
            continue
        row = _split(number, line, delimiter)
        if missing := [position for position in positions if position >= len(row) or not row[position]]:
            raise ValueError(f"line {number}: {line.strip()[:80]!r} has nothing in column {missing[0]}")
        ends += [row[position] for position in positions[:2]]
        if first_text is None and not all(map(_INTEGER.fullmatch, ends[-2:])):
            first_text = number
        for position in positions[2:]:
            if not _is_number(row[position]):
                raise ValueError(f"line {number}: the weight is {row[position]!r}; expected a number")
            values.append(float(row[position]))
    if first_text and all(map(_is_number, ends)):
        raise ValueError(
            f"line {first_text}: a vertex is a fraction; expected integers or names (see columns=)"
        )
    whole = [] if first_text else [int(end.partition(".")[0]) for end in ends]
    labels = np.array(ends, np.dtypes.StringDType()) if first_text else _integers(whole)
    return labels.reshape(-1, 2), np.array(values) if positions[2:] else None


def _integers(values: list[int]) -> np.ndarray:
    fits = all(-(2**63) <= value < 2**63 for value in values)
    return np.array(values, np.int64 if fits else object)
