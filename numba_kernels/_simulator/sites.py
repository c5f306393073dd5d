"""Places in a kernel's source."""

import linecache
import os
import traceback
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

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


class Site(NamedTuple):
    """A line of a kernel, and which of the operations that it causes."""

    file: str
    line: int
    path: tuple[int, ...]

    @property
    def place(self) -> SourceLine:
        return SourceLine(self.file, self.line)

    def __str__(self) -> str:
        return str(self.place)


@cache
def _depth(file: str) -> int:
    return 2 if file.startswith(_MACHINERY) else 1 if file.startswith(_BLOCKS) else 0


def _instruction_at(code: CodeType, offset: int) -> int:
    """Once Python has specialised an instruction, a frame may point into the cache that follows it."""
    opcodes = code.co_code
    while not opcodes[offset]:
        offset -= 2
    return offset


def site_of(frame: FrameType | None) -> Site:
    """The innermost place outside the simulator and the building blocks."""
    path: tuple[int, ...] = ()
    while frame is not None:
        depth = _depth(frame.f_code.co_filename)
        if depth < 2:
            path += (_instruction_at(frame.f_code, frame.f_lasti),)
        if not depth:
            return Site(frame.f_code.co_filename, frame.f_lineno, path)
        frame = frame.f_back
    return Site("?", 0, path)


def site_of_error(error: Exception) -> SourceLine:
    places = [
        SourceLine(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return next((place for place in reversed(places) if not _depth(place.file)), SourceLine("?", 0))
