"""A file's text, and which of its lines hold data."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

_PIECE = 2**19  # characters that are split into lines at a time
_BLANK = " \t,;\ufeff"  # a spreadsheet writes an empty row as bare delimiters


def text_of(path: str | os.PathLike[str], encoding: str | None) -> str:
    """All lines end in a line feed. A byte that is not of the encoding matters only if it is in a label."""
    data = Path(path).read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"the gzip data is cut off or damaged ({error})") from None
    encoding = encoding or ("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    try:
        text = data.decode(encoding, "surrogateescape").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: it is not {encoding} text ({error.reason}); see encoding=") from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (place := text.find("\0")) >= 0:
        expected = f"{encoding} text, plain or gzipped (see encoding=)"
        raise ValueError(f"line {line_at(text, place)}: it holds NUL bytes; expected {expected}")
    return text if text.endswith("\n") else text + "\n"


def line_at(text: str, place: int) -> int:
    return text.count("\n", 0, place) + 1


def pieces_of(text: str, skipped: int = 0) -> Iterator[str]:
    """The text after so many lines, in pieces of whole lines that fit the processor's cache."""
    start = 0
    for _ in range(skipped):
        start = text.index("\n", start) + 1
    while start < len(text):
        stop = text.index("\n", min(start + _PIECE, len(text) - 1))
        yield text[start:stop]
        start = stop + 1


def holds_data(line: str, comments: tuple[str, ...]) -> bool:
    return bool((bare := line.strip()).strip(_BLANK)) and not bare.lstrip("\ufeff").startswith(comments)


def numbered_lines(text: str, comments: tuple[str, ...], skipped: int = 0) -> Iterator[tuple[int, str]]:
    """The lines that hold data, each with its number."""
    lines = (line for piece in pieces_of(text, skipped) for line in piece.split("\n"))
    return ((number, line) for number, line in enumerate(lines, skipped + 1) if holds_data(line, comments))


def without_comments(piece: str, comments: tuple[str, ...]) -> str:
    """Blank lines may remain."""
    if any(prefix[0] in piece and prefix in piece for prefix in comments):
        return "\n".join([line for line in piece.split("\n") if holds_data(line, comments)])
    return piece


def data_lines(piece: str, comments: tuple[str, ...]) -> list[str]:
    lines = (piece := without_comments(piece, comments)).split("\n")
    has_blanks = re.search(r"\n[\s,;\ufeff]*\n", f"\n{piece}\n")
    return [line for line in lines if holds_data(line, comments)] if has_blanks else lines


def shown(line: str) -> str:
    return repr(line.strip()[:80])


def is_undecoded(text: str) -> bool:
    return bool(re.search("[\udc80-\udcff]", text))
