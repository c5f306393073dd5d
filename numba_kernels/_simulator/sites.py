"""Places in a kernel's source."""

import linecache
import os
import traceback
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Frames of the first are of no interest. Those of the second tell accesses apart, but people want the caller.
_MACHINERY, _BLOCKS = (
    tuple(os.path.join(_PACKAGE, name, "") for name in names)
    for names in (("_simulator", "ptx", "_compiler"), ("device", "layout"))
)


class SourceLine(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f", `{self.text}`" if self.text else "")


class Site:
    """A line of a kernel, and which of the operations that it causes. There is one object for each."""

    __slots__ = ("place",)

    def __init__(self, place: SourceLine) -> None:
        self.place = place

    def __str__(self) -> str:
        return str(self.place)


@cache
def _site(file: str, line: int, path: tuple[int, ...]) -> Site:
    return Site(SourceLine(file, line))


class _Depths(dict[str, int]):
    def __missing__(self, file: str) -> int:
        self[file] = 2 if file.startswith(_MACHINERY) else 1 if file.startswith(_BLOCKS) else 0
        return self[file]


_DEPTHS = _Depths()
# By the addresses of the frames' instructions. An entry holds the code, so that those are not used again.
_KNOWN: dict[Any, tuple[Site, list[CodeType]]] = {}
_MOST_KNOWN = 50_000


def kernel_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Those of the kernel and its helpers, the innermost first."""
    while frame is not None:
        if not _DEPTHS[frame.f_code.co_filename]:
            yield frame
        frame = frame.f_back


def _instruction_at(code: CodeType, offset: int) -> int:
    """Once Python has specialised an instruction, a frame may point into the cache that follows it."""
    opcodes = code.co_code
    while not opcodes[offset]:
        offset -= 2
    return offset


def site_of(innermost: FrameType | None) -> Site:
    """The innermost place outside the simulator and the building blocks."""
    key: tuple[int, ...] = ()
    frame = innermost
    while frame is not None:
        code = frame.f_code
        if (depth := _DEPTHS[code.co_filename]) < 2:
            key += (id(code) + frame.f_lasti,)
            if not depth:
                break
        frame = frame.f_back
    if (known := _KNOWN.get(key)) is None:
        if len(_KNOWN) > _MOST_KNOWN:
            _KNOWN.clear()
        known = _KNOWN[key] = _find_site(innermost)
    return known[0]


def _find_site(frame: FrameType | None) -> tuple[Site, list[CodeType]]:
    path: tuple[int, ...] = ()
    codes = []
    while frame is not None:
        depth = _DEPTHS[frame.f_code.co_filename]
        if depth < 2:
            path += (_instruction_at(frame.f_code, frame.f_lasti),)
            codes.append(frame.f_code)
        if not depth:
            return _site(frame.f_code.co_filename, frame.f_lineno, path), codes
        frame = frame.f_back
    return _site("?", 0, path), codes


def site_of_error(error: Exception) -> SourceLine:
    places = [
        SourceLine(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return next((place for place in reversed(places) if not _DEPTHS[place.file]), SourceLine("?", 0))
