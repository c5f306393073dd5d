"""The top of an edge list: its delimiter, and the rows that are no edges."""

import csv
import itertools
import re
from typing import NamedTuple

from .text import numbered_lines

USUAL_NAME = re.compile(
    r"(source|src|target|tgt|dst|dest|destination|from|to)(.?node)?(.?id)?|(node|id|vertex).?[12ab]"
)
# These are a header only if they look like no vertex below them.
_LIKELY_NAME = re.compile(
    r"(u|v|v1|v2|head|tail|parent|child|start|end|origin|sender|receiver|recipient|follower|followee|followed"
    r"|citing|cited|user|item|friend|left|right|subject|object|(source|target|from|to)[ _.-].+)(.?id)?"
)
_SAMPLE = 30  # rows from which all this is judged
_MOST = 4  # rows above the edges
MISSING = frozenset(["na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"])
WAY_OUT = "remove it, or say header=True or header=False to take the file as it is"


class Heading(NamedTuple):
    delimiter: str | None  # None stands for any run of blanks
    names: list[str]
    lines: int  # to skip


def split(number: int, line: str, delimiter: str | None) -> list[str]:
    if '"' not in line:
        return [field.strip() for field in line.split(delimiter)]
    line = line.strip(" ") if delimiter else line.strip().replace("\t", " ")
    try:
        fields = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(f"line {number}: its quotes do not match ({error})") from None
    return [field.strip() for field in fields]


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _delimiter(lines: list[str]) -> str | None:
    bare = [re.sub(r'"[^"]*"|\{.*\}', "x", line).strip() for line in lines[min(len(lines) // 2, _MOST) :]]
    if all(is_number(field) for line in bare for field in line.split()):
        return None
    # A mark that comes only after two numbers, or in a third field of digits, is part of a later field.
    if all(re.match(r"\d+\s+\d+\s|[^\s,;]+\s+[^\s,;]+\s+-?\d+(,\d+)?$", line) for line in bare):
        return "\t" if all("\t" in line for line in bare) and any(" " in line for line in bare) else None
    # Bars are also common within labels, as in sp|P69905|HBA.
    marks = "\t;,|" if any(sum("|" in word for word in line.split()) < 2 for line in bare) else "\t;,"
    return next((mark for mark in marks if 2 * sum(mark in line for line in bare) > len(bare)), None)


def heading_of(text: str, comments: tuple[str, ...], header: bool | str, fields: list[int | str]) -> Heading:
    sample, skipped = list(itertools.islice(numbered_lines(text, comments), _SAMPLE)), 0
    if sample and (
        said := re.fullmatch(r'"?sep=(.)"?', sample[0][1].strip(" "), re.IGNORECASE)
    ):  # as Excel has it
        delimiter, skipped = None if said[1] == " " else said[1], sample.pop(0)[0]
    else:
        delimiter = _delimiter([line for _, line in sample])
    rows = [(number, without_empty_end(split(number, line, delimiter))) for number, line in sample]
    named = {field for field in fields if isinstance(field, str)}
    if header is False or not rows:
        return Heading(delimiter, [], skipped)

    positions = [field for field in fields[:2] if isinstance(field, int)]
    for i, (number, row) in enumerate(rows[:_MOST]):
        ends = [row[p].lower() for p in positions if p < len(row)]
        is_named = named <= set(row) if named else len(ends) == 2 and all(map(USUAL_NAME.fullmatch, ends))
        if header == "auto" and not named and len(ends) == 2:
            below = [field for _, other in rows[i + 1 :] if other != row for field in other]
            is_named = _are_names(ends, {field.lower() for field in below}, is_named)
        if is_named and not any(_could_be_edge(above, row, positions) for _, above in rows[:i]):
            return Heading(delimiter, row, number)
    if header == "auto" and positions == [0, 1]:
        _refuse_ends_elsewhere(*rows[0])
    count = _text_rows(rows, fields) if not named else 0
    width = len(rows[-1][1])
    full = [(number, row) for number, row in rows[:count] if len(row) == width]
    if header == "auto" and len(full) > 1:
        raise ValueError(
            f"line {full[1][0]}: {_shown(full[1][1])} is a second row of text above numbers; {WAY_OUT}"
        )
    if header is True or named:
        number, row = full[0] if full else rows[0]
        return Heading(delimiter, row, number)
    if count:
        return Heading(delimiter, full[0][1] if full else [], rows[count - 1][0])
    if _is_text_above_weights(rows, positions):
        return Heading(delimiter, rows[0][1], rows[0][0])
    return Heading(delimiter, [], _odd_first_row(rows, positions) or skipped)


def _are_names(ends: list[str], below: set[str], are_usual: bool) -> bool:
    """Whether a row's ends name their columns: protein1 and protein2 do, unless protein3 comes below."""
    numbered = re.fullmatch(r"(\D{3,}?)[1a](\D*) \1[2b]\2", " ".join(ends))
    if numbered and any(
        re.fullmatch(rf"{re.escape(numbered[1])}(\d+|\w){re.escape(numbered[2])}", x) for x in below
    ):
        return False
    are_letters = len(ends[0]) < 3 and any(re.fullmatch(r"[a-z]\d*", field) for field in below)
    are_likely = bool(numbered) or (all(map(_LIKELY_NAME.fullmatch, ends)) and not are_letters)
    has_numbers = any(map(is_number, below))  # then text above them says more
    return are_usual or (are_likely and bool(below) and below.isdisjoint(ends) and not has_numbers)


def _is_text_above_weights(rows: list[tuple[int, list[str]]], positions: list[int]) -> bool:
    """Where the vertices have names, only another column can show a header: by a word above numbers."""
    (_, first), below = rows[0], [row for _, row in rows[1:] if row != rows[0][1]]
    if not below or any(row[p] in first for row in below for p in positions if p < len(row)):
        return False
    return any(
        name.lower() not in MISSING
        and not re.match(r"$|[-+.]?\d", name)
        and not is_number(name)
        and all(len(row) == len(first) and (is_number(row[p]) or re.match(r"\d", row[p])) for row in below)
        for p, name in enumerate(first)
        if p not in positions
    )


def _refuse_ends_elsewhere(number: int, row: list[str]) -> None:
    """Under "id,source,target", the first two columns would give a wrong graph and no error."""
    usual = tuple(field for field in row if USUAL_NAME.fullmatch(field.lower()))
    if len(usual) >= 2 and usual[:2] != tuple(row[:2]):
        found = f"{_shown(row)} has the ends of an edge in other columns than the first two"
        raise ValueError(f"line {number}: {found}; say columns={usual[:2]}, or header=True to keep to those")


def without_empty_end(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, field in enumerate(row) if field), default=0)]


def _shown(row: list[str]) -> str:
    return repr(" ".join(row)[:80])


def _could_be_edge(row: list[str], header: list[str], positions: list[int]) -> bool:
    return len(row) == len(header) and (not positions or all(is_number(row[p]) for p in positions))


def _text_rows(rows: list[tuple[int, list[str]]], fields: list[int | str]) -> int:
    """How many rows of text stand above a column of numbers."""
    positions = [field for field in fields if isinstance(field, int)]
    for count in range(1, min(_MOST + 1, len(rows))):
        numeric = [p for p in positions if all(p < len(row) and is_number(row[p]) for _, row in rows[count:])]
        if numeric:
            # A title may have a number in it, such as a year, but not in every place that an edge has.
            is_text = (
                sum(p < len(row) and is_number(row[p]) for p in numeric)
                < (len(numeric) if len(row) != len(rows[-1][1]) else 1)
                and not all(map(is_number, row))
                for _, row in rows[:count]
            )
            return count if all(is_text) else 0
    return 0


def _odd_first_row(rows: list[tuple[int, list[str]]], positions: list[int]) -> int:
    """The line of a title above named vertices, or 0. A row that could be that or an edge is refused."""
    (number, first), widths = rows[0], {len(row) for _, row in rows[1:]}
    if len(widths) != 1 or len(first) in widths:
        return 0
    if len(first) <= max(positions) < min(widths) and not any(map(is_number, first)):
        return number
    is_size_line = len(first) == 3 and first[0] == first[1] and all(map(str.isdecimal, first))
    if len(rows) > 2 and len(first) > max(positions) and (is_size_line or not any(map(is_number, first))):
        found = f"has {len(first)} fields and the rows below have {min(widths)}, so it may be a title"
        raise ValueError(f"line {number}: {_shown(first)} {found}; {WAY_OUT}")
    return 0
