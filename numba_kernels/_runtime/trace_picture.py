"""A trace's picture: a table of its launches."""

import os
from html import escape
from typing import Any

from ..layout._pictures import figure, fill_of

_MOST_LAUNCHES, _MOST_BARS = 40, 8
_CELL = 'style="text-align:left;vertical-align:top;padding:3px 10px;border-top:1px solid #8886"'


def _bars(counts: dict[str, int], colour: int) -> str:
    largest = sorted(counts.items(), key=lambda pair: -pair[1])[:_MOST_BARS]
    style = f"min-width:10em;max-width:26em;margin:1px 0;background:linear-gradient(90deg,{fill_of(colour)}"
    if not any(" " in name for name in counts):  # an instruction stays beside its count
        style = f"white-space:nowrap;{style}"
    return "".join(
        f'<div style="{style} {count / largest[0][1]:.0%},transparent 0)">{count:,} {escape(name)}</div>'
        for name, count in largest
    )


def _of(file: str) -> str:
    name = os.path.basename(file)
    return (
        "" if name.removesuffix(".py").isdecimal() else f" of {name}"
    )  # a notebook's cells are numbered files


def _size(lengths: tuple[int, ...]) -> str:
    return " x ".join(map(str, lengths)).removesuffix(" x 1").removesuffix(" x 1")


def _by_line(counts: dict[Any, int], colour: int) -> str:
    lines = {f"at line {at.line}{_of(at.file)}: {at.text[:60]}": count for at, count in counts.items()}
    return _bars(lines, colour) or "none"


def trace_picture(launches: list[Any]) -> str:
    names = ["kernel", "backend", "grid", "block", "shared bytes"]
    if any(launch.instructions is not None for launch in launches):
        names += ["warp instructions", "bank conflicts", "extra sectors"]
    rows = ["".join(f"<th {_CELL}>{name}</th>" for name in names)]
    for launch in launches[:_MOST_LAUNCHES]:
        shared = f"{launch.shared_bytes:,}"
        if launch.static_shared_bytes:
            shared = f"{launch.static_shared_bytes:,} static" + f"<br>{shared} dynamic" * (shared != "0")
        cells = [escape(launch.kernel), launch.backend, _size(launch.grid), _size(launch.block), shared]
        if launch.instructions is not None:
            cells += [_bars(launch.instructions, 0), _by_line(launch.bank_conflicts_by_line, 1)]
            cells += [_by_line(launch.extra_sectors_by_line, 2)]
        rows.append("".join(f"<td {_CELL}>{cell}</td>" for cell in cells))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    shown = f", of which the first {_MOST_LAUNCHES} are shown" * (len(launches) > _MOST_LAUNCHES)
    caption = f"{len(launches)} launch{'es' * (len(launches) != 1)}{shown}."
    return figure(
        f'<table style="border-collapse:collapse;table-layout:auto;margin:0">{table}</table>', caption
    )
