"""Places in a kernel's source."""

import os
import traceback
from functools import cache
from types import FrameType
from typing import NamedTuple

from .. import ptx

_MACHINERY = (os.path.dirname(__file__), os.path.dirname(ptx.__file__))


class Site(NamedTuple):
    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@cache
def _is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)


def site_of(frame: FrameType | None) -> Site:
    """The innermost place outside the simulator."""
    while frame is not None and _is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) if frame else Site("?", 0, 0)


def site_of_error(error: Exception) -> Site:
    places = [
        Site(frame.f_code.co_filename, line, 0) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return next((site for site in reversed(places) if not _is_machinery(site.file)), site_of(None))
