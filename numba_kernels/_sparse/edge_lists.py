"""Edge lists: one edge to a line. NumPy parses them, or the csv module where there are quotes."""

import csv
import itertools
import operator
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from .headings import WAY_OUT, Heading, heading_of, is_number, split
from .labels import numbered, vertices_of
from .lookalikes import FirstRows, refuse_other_formats, refuse_skipped_edges
from .text import data_lines, numbered_lines, pieces_of, shown, without_comments

_USUAL_COMMENTS = "#", "%", "//"


def read_edges(text: str, header: Any, fields: list[int | str], comments: Any) -> tuple[Any, ...]:
    """The sorted labels, each line's two vertices, and the values or None. `fields` are ends and weight."""
    prefixes, guesses = _USUAL_COMMENTS if comments is None else comments, header == "auto"
    refuse_other_formats(text, prefixes, guesses)
    heading = heading_of(text, prefixes, header, fields)
    for field in fields:
        if isinstance(field, str) and field not in heading.names:
            known = (
                f"the header in line {heading.lines} has {heading.names}"
                if heading.names
                else "it has no header"
            )
            raise ValueError(f"it has no column {field!r}; {known}")
    positions = [heading.names.index(field) if isinstance(field, str) else field for field in fields]
    if fields[:2] in ([0, 1], [1, 0]):
        FirstRows(text, prefixes, heading, positions[2] if positions[2:] else None).refuse_if_doubtful(
            guesses
        )
    body = _Body(text, prefixes, heading, positions, guesses)
    labels, ends, values = body.with_integer_labels() or body.with_any_labels()
    if comments is None:
        refuse_skipped_edges(text, prefixes, heading, positions[:2], labels)
    return labels, ends.reshape(-1, 2), values


def _has_unusual_integers(piece: str) -> bool:
    """Whether a field starts like 007, +7 or -0, and so may be another label than the one that NumPy sees."""
    codes = np.frombuffer(f"\n{piece}\n".encode(errors="replace"), np.uint8)
    before, after = codes[:-2], codes[2:]
    is_padded = (
        (codes[1:-1] == ord("0")) & (after - ord("0") < 10) & ((before <= ord(",")) | (before >= ord(";")))
    )
    has_sign = ("+" in piece or "-" in piece) and re.search(r"(\+|-0(?!\.))(?<![\w:]\+)(?<![\w:]-0)", piece)
    return bool(has_sign or is_padded.any())


@dataclass
class _Body:
    """The lines below the heading."""

    text: str
    comments: tuple[str, ...]
    heading: Heading
    positions: list[int]
    guesses: bool

    def with_integer_labels(self) -> tuple[Any, ...] | None:
        """The quick way. What it cannot read is left to the other, which can say why."""
        tables = []
        for piece in pieces_of(self.text, self.heading.lines):
            lines = (piece := without_comments(piece, self.comments)).split("\n")
            if '"' in piece or _has_unusual_integers(piece):
                return None
            if (table := self._table(lines, np.int64)) is None:
                # Floats will do if they are written like 5.0, and are small enough to be exact.
                table = None if ".00" in piece or "e" in piece.lower() else self._table(lines, np.float64)
                if (
                    table is None
                    or not ((abs(table["ends"]) < 2**53) & (table["ends"] == np.rint(table["ends"]))).all()
                ):
                    return None
            tables.append(table)
        if not tables:
            return None
        ends = np.concatenate([table["ends"].astype(np.int64, copy=False) for table in tables])
        values = np.concatenate([table["weight"][:, 0] for table in tables]) if self.positions[2:] else None
        return *numbered(ends.ravel()), values

    def _table(self, lines: list[str], dtype: Any) -> np.ndarray | None:
        fields = [("ends", dtype, (2,)), ("weight", float, (len(self.positions) - 2,))]
        try:
            with warnings.catch_warnings(action="error"):  # older NumPy only warns as it cuts 1.5 to 1
                warnings.simplefilter("ignore", UserWarning)  # that there are no lines
                return np.loadtxt(
                    lines, fields, None, self.heading.delimiter, usecols=self.positions, ndmin=1
                )
        except (DeprecationWarning, ValueError):
            return None

    def with_any_labels(self) -> tuple[Any, ...]:
        seen: dict[str, int] = defaultdict(itertools.count().__next__)
        ends, values = [np.zeros(0, np.int32)], [np.zeros(0)]
        for piece in pieces_of(self.text, self.heading.lines):
            if not (lines := data_lines(piece, self.comments)):
                continue
            try:
                labels, weights = self._columns(lines, '"' in piece)
            except (csv.Error, IndexError, ValueError) as error:
                raise self._first_fault() or ValueError(error) from None
            ends.append(np.fromiter(map(seen.__getitem__, labels), np.int32, len(labels)))
            values.append(weights)
        names = self.heading.names
        named = [names[position] for position in self.positions[:2] if position < len(names)]
        may_repeat = self.guesses and named and {*named} <= {label.strip() for label in seen}
        if (may_repeat or not all(map(str.strip, seen))) and (fault := self._first_fault()):
            raise fault
        found = vertices_of(list(seen), np.concatenate(ends), self._error, self.guesses)
        return *found, np.concatenate(values) if self.positions[2:] else None

    def _columns(self, lines: list[str], has_quotes: bool) -> tuple[list[str], np.ndarray]:
        """Each line's two labels, one after the other, and the weights."""
        delimiter = self.heading.delimiter
        if has_quotes:  # NumPy allows no blank before a quote
            bare = (line.strip(" ") if delimiter else line.strip().replace("\t", " ") for line in lines)
            rows = csv.reader(bare, delimiter=delimiter or " ", skipinitialspace=True, strict=True)
            table = np.array(list(map(operator.itemgetter(*self.positions), rows)), object)
        else:
            table = np.loadtxt(lines, object, None, delimiter, usecols=self.positions, ndmin=2)
        if len(table) != len(lines):
            raise ValueError("a quote runs on into the next line")
        return table[:, :2].ravel().tolist(), table[:, 2:].astype(float).ravel()

    def _first_fault(self) -> Any:
        for number, line in numbered_lines(self.text, self.comments, self.heading.lines):
            row = split(number, line, self.heading.delimiter)
            if missing := [
                position for position in self.positions if position >= len(row) or not row[position]
            ]:
                return ValueError(f"line {number}: {shown(line)} has nothing in column {missing[0]}")
            if self.guesses and row[: len(self.heading.names) + 1] == self.heading.names:
                return ValueError(f"line {number}: it repeats the header; {WAY_OUT}")
            if self.positions[2:] and not is_number(weight := row[self.positions[2]]):
                return ValueError(f"line {number}: the weight is {weight!r}; expected a number")
        return None

    def _error(self, edge: int, message: str) -> ValueError:
        lines = numbered_lines(self.text, self.comments, self.heading.lines)
        number, line = next(itertools.islice(lines, edge, None))
        return ValueError(f"line {number}: {message.format(shown(line))}")
