"""Edge lists: one edge to a line."""

import io
import re
from typing import Any

import numpy as np

from .._compiler import native
from .headings import WAY_OUT, Heading, heading_of, is_number, lines_of, split

_INTEGER = re.compile(r"[+-]?[0-9]+(\.0*)?")  # spreadsheets and pandas write 7 as 7.0
_LARGE = 2**18  # bytes, from which the compiled loops are worth loading
_FIRST_BITS = 12  # of the hash table of ids, which doubles when it is half full
_RARE = 0.05  # of the lines: text in so few is taken for damage


def read_edges(data: bytes, header: bool | str, fields: list[int | str]) -> tuple[Any, ...]:
    """The sorted labels, each line's two vertices, and the values or None. `fields` are ends and weight."""
    heading = heading_of(data, header, fields)
    for field in fields:
        if isinstance(field, str) and field not in heading.names:
            known = (
                f"the header in line {heading.lines} has {heading.names}"
                if heading.names
                else "it has no header"
            )
            raise ValueError(f"it has no column {field!r}; {known}")
    positions = [heading.names.index(field) if isinstance(field, str) else field for field in fields]
    if len(data) >= _LARGE and (found := _read_numbers(data, heading, positions)):
        return *_numbered(found[0]), found[1]
    ends, values = _read_any(data, heading, positions, guesses=header == "auto")
    labels, vertices = np.unique(ends, return_inverse=True)
    return labels, vertices.reshape(-1, 2), values


def _parse_loop() -> Any:
    def loop(
        at: int, size: int, text: Any, delimiter: int, first: int, second: int, ends: Any, count: Any
    ) -> None:
        """Two plain integers from each line; `delimiter` is 0 for blanks. It gives up on all else."""
        edges, count[0] = 0, -1
        while at < size:
            while text[at] != delimiter and (text[at] == 32 or text[at] == 9):
                at += 1
            if text[at] != 10 and text[at] != 13 and text[at] != 35 and text[at] != 37:
                for field in range(max(first, second) + 1):
                    if field in (first, second):
                        sign = -1 if text[at] == 45 else 1
                        at += sign < 0
                        start, number = at, 0
                        while 48 <= text[at] <= 57:
                            number, at = 10 * number + (text[at] - 48), at + 1
                        if at == start or at - start > 19 or number < 0:
                            return
                        ends[2 * edges + (field == second)] = sign * number
                    else:
                        while text[at] != delimiter and text[at] != 10 and (delimiter or text[at] > 32):
                            if text[at] == 34:
                                return
                            at += 1
                    start = at
                    while text[at] != delimiter and (text[at] == 32 or text[at] == 9):
                        at += 1
                    if text[at] == delimiter:
                        at += 1
                        while text[at] == 32:
                            at += 1
                    elif text[at] != 10 and text[at] != 13 and (delimiter or at == start):
                        return
                edges += 1
            while text[at] != 10:
                at += 1
            at += 1
        count[0] = edges

    return loop


def _read_numbers(data: bytes, heading: Heading, positions: list[int]) -> tuple[np.ndarray, Any] | None:
    """The quick way, for integer labels. What it cannot read is left to `_read_any`, which can say why."""
    start, text, delimiter = 0, np.frombuffer(data, np.uint8), ord(heading.delimiter or "\0")
    for _ in range(heading.lines):
        start = data.index(b"\n", start) + 1
    ends, count = (
        np.empty((len(data) // 4 + 1, 2), np.int64),
        np.zeros(1, np.int64),
    )  # pages come as they are used
    native(_parse_loop, (), text, delimiter, *positions[:2], ends, count)(start, len(data))
    if count[0] <= 0:
        return None
    if not positions[2:]:
        return ends[: count[0]], None
    try:
        values = np.loadtxt(
            io.BytesIO(data[start:]),
            delimiter=heading.delimiter,
            usecols=positions[2],
            comments="#",
            ndmin=1,
            encoding="utf-8",
        )
    except ValueError:
        return None
    return (ends[: count[0]], values) if len(values) == count[0] else None


def _number_loop() -> Any:
    def loop(start: int, stop: int, ids: Any, table: Any, bits: int, count: Any, out: Any) -> None:
        """Number the ids in the order in which they first come, by a hash table of (id, number + 1)."""
        for i in range(start, stop):
            slot = np.int64(np.uint64(ids[i]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
            while table[2 * slot + 1] and table[2 * slot] != ids[i]:
                slot = (slot + 1) & (1 << bits) - 1
            if not table[2 * slot + 1]:
                table[2 * slot] = ids[i]
                count[0] = table[2 * slot + 1] = count[0] + 1
            out[i] = table[2 * slot + 1] - 1

    return loop


def _numbered(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse, which would take longer than all the rest."""
    lowest, highest = int(ends.min()), int(ends.max())
    if lowest >= 0 and highest < 2 * ends.size:
        occurs = np.zeros(highest + 1, bool)
        occurs[ends] = True
        return np.flatnonzero(occurs), (np.cumsum(occurs, dtype=np.int32) - 1).take(ends)
    ids, vertices, done = ends.ravel(), np.empty(ends.size, np.int32), 0
    labels, bits, count = ids[:0], 0, np.zeros(1, np.int64)
    while done < len(ids):  # a round for each size of the table
        bits = max(bits + 1, _FIRST_BITS)
        table, count[0] = np.zeros(2 << bits, np.int64), 0
        native(_number_loop, (), labels, table, bits, count, np.empty(len(labels), np.int32))(0, len(labels))
        number = native(_number_loop, (), ids, table, bits, count, vertices)
        while done < len(ids) and count[0] < 2**bits // 2:
            number(done, done := min(done + 2**bits // 4, len(ids)))
        used = table.reshape(-1, 2)[table[1::2] > 0]
        labels = np.empty(len(used), np.int64)
        labels[used[:, 1] - 1] = used[:, 0]
    order, ranks = np.argsort(labels), np.empty(len(labels), np.int32)
    ranks[order] = np.arange(len(labels))
    return labels[order], ranks.take(vertices).reshape(ends.shape)


def _read_any(data: bytes, heading: Heading, positions: list[int], guesses: bool) -> tuple[np.ndarray, Any]:
    ends: list[str] = []
    values: list[float] = []
    texts: list[tuple[int, str]] = []  # the lines with a vertex that is no integer
    for number, line in lines_of(data):
        if number <= heading.lines:
            continue
        row = split(number, line, heading.delimiter)
        if missing := [position for position in positions if position >= len(row) or not row[position]]:
            raise ValueError(f"line {number}: {line.strip()[:80]!r} has nothing in column {missing[0]}")
        if guesses and row == heading.names:
            raise ValueError(f"line {number}: it repeats the header; {WAY_OUT}")
        ends += [row[position] for position in positions[:2]]
        if not all(map(_INTEGER.fullmatch, ends[-2:])):
            texts.append((number, line))
        for position in positions[2:]:
            if not is_number(row[position]):
                raise ValueError(f"line {number}: the weight is {row[position]!r}; expected a number")
            values.append(float(row[position]))
    if texts:
        _refuse_if_doubtful(ends, texts, heading, guesses)
    labels = np.array(ends, np.dtypes.StringDType()) if texts else _integers(ends)
    return labels, np.array(values) if positions[2:] else None


def _refuse_if_doubtful(
    ends: list[str], texts: list[tuple[int, str]], heading: Heading, guesses: bool
) -> None:
    """Text among numbers would silently turn every label into a name."""
    number, line = texts[0]
    if all(map(is_number, ends)) and not all(end.isalpha() for end in ends if not _INTEGER.fullmatch(end)):
        raise ValueError(f"line {number}: a vertex is a fraction; expected integers or names (see columns=)")
    is_units = heading.names and len(texts) == 1 and len(ends) > 4 and not any(map(is_number, ends[:2]))
    if guesses and (len(texts) <= _RARE * len(ends) / 2 or is_units):
        raise ValueError(
            f"line {number}: {line.strip()[:80]!r} has text where other lines have numbers; {WAY_OUT}"
        )


def _integers(ends: list[str]) -> np.ndarray:
    values = [int(end.partition(".")[0]) for end in ends]
    return np.array(values, np.int64 if all(-(2**63) <= value < 2**63 for value in values) else object)
