"""Files that would parse as edge lists, but mean something else. They are judged by their first rows."""

import itertools
import re

import numpy as np

from .headings import USUAL_NAME, WAY_OUT, Heading, is_number, split, without_empty_end
from .text import line_at, numbered_lines, shown

_SAMPLE = 1000  # rows
_FORMATS = {  # by a line near the top
    "HTML, XML or GraphML": r"<(!|\?xml\b|html\b|graphml\b|gexf\b).*",
    "JSON": r'[\[{]|[\[{]\s*(".*"\s*[:,]|[\[{]).*',
    "DIMACS": r"p\s+[a-z]+\s+\d+\s+\d+",
    "Pajek": r"\*(vertices|network)\s.*|\*(arcs|edges)(list)?",
    "GML": r"graph\s*\[.*",
    "DOT": r"(strict\s+)?(di)?graph\b[^,;'}]*\{([^'}]*|.*(--|->).*)",
    "UCINET's DL": r"dl[\s,]+n\s*=.*|format\s*=\s*(edgelist|nodelist|fullmatrix).*",
    "GDF": r"nodedef>.*",
    "LEDA": r"leda\.graph",
    "a Git LFS pointer": r"version https://git-lfs.*",
    "a server's error": r"[45]\d\d:? (not found|forbidden|unauthorized|bad gateway)",
}
_ARROWS = {"->", "-->", "--", "-", "=>", "<->"}
Doubt = tuple[int, str] | None  # a line, and what else it may mean


def refuse_other_formats(text: str, comments: tuple[str, ...], guesses: bool) -> None:
    """Without guesses, a format counts only if it shows in the first line."""
    for row, (number, line) in enumerate(
        itertools.islice(numbered_lines(text, comments), 200 if guesses else 1)
    ):
        for name, pattern in _FORMATS.items():
            is_near_the_top = row < 5 or name == "DIMACS"  # which may have many comments of its own
            if is_near_the_top and re.fullmatch(pattern, line.strip(), re.IGNORECASE):
                expected = "an edge list or a Matrix Market file; NetworkX can read many other formats"
                raise ValueError(f"line {number}: {shown(line)} looks like {name}; expected {expected}")


class FirstRows:
    """The rows below the heading, for a file whose ends are taken from its first two columns."""

    def __init__(self, text: str, comments: tuple[str, ...], heading: Heading, weight: int | None) -> None:
        self._text, self._comments, self._heading, self._weight = text, comments, heading, weight
        self._lines = dict(itertools.islice(numbered_lines(text, comments, heading.lines), _SAMPLE))
        self._rows = {number: self._fields(number, line) for number, line in self._lines.items()}
        self._top, self._widths = min(self._rows, default=0), {len(row) for row in self._rows.values()}
        self._columns = [[row[n] for row in self._rows.values() if n < len(row)] for n in range(3)]

    def _fields(self, number: int, line: str) -> list[str]:
        """Without a comment at the end, and with NetworkX's dictionary as one field."""
        line = re.sub(r'\s(#|%|//)[^"]*$', "", re.sub(r'(?<=[\s,;])\{[^"]*\}\s*$', "{}", line))
        return without_empty_end(split(number, line, self._heading.delimiter))

    def refuse_if_doubtful(self, guesses: bool) -> None:
        if min(self._widths, default=0) < 2:
            return  # the reader will say so
        if min(self._widths) > 2 and (self._has_a_named_index() or (guesses and self._counts_its_rows())):
            found = "the first column seems to number the rows"
            raise ValueError(f"line {self._heading.lines or self._top}: {found}; say columns=(1, 2)")
        judges = (
            self._size_line,
            self._matrix,
            self._relation,
            self._split_label,
            self._neighbours,
            self._comma,
        )
        for number, meaning in filter(None, (judge() for judge in judges if guesses)):
            raise ValueError(f"line {number}: {shown(self._lines[number])} may {meaning}; {WAY_OUT}")

    def _has_a_named_index(self) -> bool:
        """As pandas and R write one."""
        names = self._heading.names
        return len(names) > 2 and names[0].lower() in ("", "unnamed: 0", "index")

    def _counts_its_rows(self) -> bool:
        (first, second, third), names, count = self._columns, self._heading.names, len(self._rows)
        if self._weight == 2 or not any(first == [str(n + start) for n in range(count)] for start in (0, 1)):
            return False
        if len(names) > 2:
            return bool(re.fullmatch(r"(edge|row)?.?(id|no)|edge|row|#", names[0].lower()))
        # A path's first column counts too, but then the second names each vertex once.
        are_ends = 2 * len({*second} & {*third}) >= len({*second, *third})
        is_no_path = {*first}.isdisjoint(second) or (count >= 20 and len({*second}) < 0.8 * count)
        return count >= 3 and are_ends and is_no_path

    def _size_line(self) -> Doubt:
        """Contests, METIS and Matrix Market without its banner start with one."""
        sizes, ids = self._rows[self._top], self._columns[0][1:] + self._columns[1][1:]
        if self._heading.names or len(ids) < 6 or len(sizes) > 3 or not all(map(str.isdecimal, sizes + ids)):
            return None
        vertices, edges, highest = int(sizes[0]), int(sizes[-1]), max(map(int, ids))
        has_all = vertices >= highest and (len(sizes) == 2 or sizes[0] == sizes[1])
        is_tight = vertices <= highest + 1 or len(self._rows) == _SAMPLE or len(self._widths) > 1
        if not (has_all and is_tight and len(ids) // 2 <= edges <= self._text.count("\n")):
            return None
        follow = sum(1 for _ in numbered_lines(self._text, self._comments, self._top))
        return (self._top, "count the vertices and the edges") if follow == edges else None

    def _matrix(self) -> Doubt:
        rows, width = list(self._rows.values()), min(self._widths)
        is_square = self._widths == {width} and len(rows) == min(width, _SAMPLE) > 2
        if not is_square or not all(is_number(field) for row in rows for field in row):
            return None
        values = np.array([list(map(float, row)) for row in rows])
        is_adjacency = np.isin(values, (0, 1)).all() or not values.diagonal().any()
        return (self._top, "be a row of an adjacency matrix") if is_adjacency else None

    def _relation(self) -> Doubt:
        """As in `a -> b`, Cytoscape's `a pp b`, and other triples."""
        first, middle, last = map(set, self._columns)
        links_names = first & last and not middle & (first | last) and not any(map(is_number, middle | last))
        has_relation = min(self._widths) > 2 and (middle <= _ARROWS or links_names)
        return (self._top, "have its ends in columns=(0, 2)") if has_relation else None

    def _split_label(self) -> Doubt:
        """NetworkX writes tuples, and names with blanks, as they are."""
        for number, row in self._rows.items():
            if row[1] == "{}":
                return number, "be part of a list of neighbours"
            is_tuple = re.fullmatch(r"[(\[][^)\]]*", row[0]) and re.search(r"[)\]]", "".join(row[1:]))
            if is_tuple or ("{}" in row[3:] and not any(map(is_number, row[2:]))):
                return number, "have a label that holds the delimiter, with no quotes around it"
        return None

    def _neighbours(self) -> Doubt:
        """Rows of several lengths, whose further fields are vertices too."""
        first, labels = self._columns[0], {*self._columns[0], *self._columns[1]}
        are_ids = all(map(str.isdecimal, labels))
        if self._heading.names or (are_ids and len({*first}) < len(first)):
            return None
        highest = 2 * max(map(int, labels)) + 1 if are_ids else -1
        for number, row in self._rows.items():
            further = row[2:] if len(row) > min(self._widths) else []
            if any(field in labels or (field.isdecimal() and int(field) <= highest) for field in further):
                return number, "list several neighbours, or have blanks in a label"
        return None

    def _comma(self) -> Doubt:
        if self._heading.delimiter == "," and self._weight == len(self._heading.names) - 1:
            for number, row in self._rows.items():
                if len(row) == self._weight + 2 and row[-1].isdecimal():
                    return number, "have a decimal comma in its weight"
        return None


def refuse_skipped_edges(
    text: str, comments: tuple[str, ...], heading: Heading, ends_at: list[int], found: np.ndarray
) -> None:
    """A line that starts with a hashtag, or with a spreadsheet's error, has been skipped as a comment."""
    if not any(prefix[0] in text for prefix in comments):
        return
    if error := re.search(r"#(?<![^\n]#)(N/A|[A-Z/0]+[!?])[\t,;].*", text):
        raise ValueError(f"line {line_at(text, error.start())}: {shown(error[0])} starts with a cell's error")
    if found.dtype.kind != "T" and len(found):
        return
    labels = set(found.tolist())
    tag, last = rf"({'|'.join(map(re.escape, comments))})\w", max(ends_at)
    for match in re.finditer(rf'^[ \t]*{tag}[^"\n]*$', text, re.MULTILINE):
        row = split(0, match[0], heading.delimiter) if labels else re.split(r"[\s,;]+", match[0].strip())
        ends = [row[position] for position in ends_at if last < len(row)]
        bare = [end.removeprefix(match[1]) for end in ends]
        if all(USUAL_NAME.fullmatch(end.lower()) for end in bare):
            continue  # it is a header, or too short for an edge
        has_tagged_end = row[0] in labels or re.match(tag, row[1])
        fits_in = len(row) == len(heading.names) if heading.delimiter and heading.names else False
        meets_a_vertex = len(row) <= last + 2 and not labels.isdisjoint(ends)
        is_switched_off = labels.issuperset(bare)
        if has_tagged_end or ((fits_in or meets_a_vertex) and not is_switched_off):
            way_out = f"say comments=() if it is one, or comments={comments} if it is not"
            raise ValueError(
                f"line {line_at(text, match.start())}: {shown(match[0])} may be an edge; {way_out}"
            )
