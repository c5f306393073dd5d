"""Pictures for notebooks. Text has the page's colour and fills are translucent, so any theme will do."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_SIDE = 320  # pixels
_HUES = (210, 30, 140, 300, 55, 180, 350, 255)
_ROW, _MARGIN = 22, 26  # pixels


class Cell(NamedTuple):
    text: str
    colour: int | None  # any number; there are 8 colours
    small: str = ""
    hint: str = ""  # shown under the pointer


def figure(picture: str, caption: str) -> str:
    return (
        f'<figure style="margin:4px 0 12px;overflow-x:auto;text-align:left">{picture}'
        f'<figcaption style="max-width:52em">{escape(caption)}</figcaption></figure>'
    )


def fill_of(colour: int) -> str:
    return f"hsla({_HUES[colour % len(_HUES)]},80%,50%,0.38)"


def labelled_grid(cells: Sequence[Sequence[Cell]], caption: str, step: int = 1) -> str:
    """With the numbers of the rows, and of the columns, which count in `step`s."""
    width = max(26, 8 + max(7 * len(cell.text) + 6 * len(cell.small) for row in cells for cell in row))
    parts = [
        _text(_MARGIN + width * (j + 0.5), 12, str(j * step), 'opacity="0.65"') for j in range(len(cells[0]))
    ]
    for i, row in enumerate(cells):
        top = _ROW * i + 18
        parts.append(_text(_MARGIN / 2, top + 15, str(i), 'opacity="0.65"'))
        for j, cell in enumerate(row):
            left, fill = _MARGIN + width * j, "none" if cell.colour is None else fill_of(cell.colour)
            small = f'<tspan font-size="9" dy="2">{escape(cell.small)}</tspan>' * bool(cell.small)
            box = f'x="{left}" y="{top}" width="{width}" height="{_ROW}" fill="{fill}"'
            parts.append(
                f'<g><title>{escape(cell.hint)}</title><rect {box} stroke="#888" stroke-width="0.5"/>'
                f"{_text(left + width / 2, top + 15, cell.text, '', small)}</g>"
            )
    size = f'width="{_MARGIN + width * len(cells[0]) + 1}" height="{_ROW * len(cells) + 19}"'
    style = 'text-anchor="middle" fill="currentColor" style="max-width:none;font:12px sans-serif"'
    return figure(f'<svg role="img" {size} {style}>{"".join(parts)}</svg>', caption)


def _text(x: float, y: float, text: str, attributes: str, markup: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}{markup}</text>'


def _squares(where: np.ndarray, attributes: str) -> str:
    """One path, with a rectangle for each run along a row."""
    edges = np.diff(where.astype(np.int8), prepend=0, append=0)
    runs = zip(np.argwhere(edges > 0), np.argwhere(edges < 0)[:, 1], strict=True)
    path = "".join(f"M{col} {row}H{end}v1H{col}z" for (row, col), end in runs)
    return f'<path {attributes} d="{path}"/>'


def _canvas(shape: tuple[float, ...], content: str) -> str:
    rows, cols = (length or 1 for length in shape)
    scale = min(_SIDE / max(rows, cols), 48)
    return (
        f'<svg role="img" width="{max(cols * scale, 8):.0f}" height="{max(rows * scale, 8):.0f}" '
        f'viewBox="0 0 {cols:g} {rows:g}" preserveAspectRatio="none" fill="currentColor" '
        f'shape-rendering="crispEdges" style="border:1px solid #888">{content}</svg>'
    )


def shaded_grid(shares: np.ndarray, caption: str) -> str:
    """A cell for each element, as strong as its share of 1; any share above 0 can be seen."""
    levels = np.ceil(np.minimum(shares, 1) * 4)
    paths = (_squares(levels == level, f'opacity="{0.1 + level / 5:.1f}"') for level in range(1, 5))
    return figure(_canvas(shares.shape, "".join(paths)), caption)


def tiled_picture(sample: np.ndarray, colours: np.ndarray, extent: tuple[float, float], caption: str) -> str:
    """Squares of these colours (none for -1), behind a finer picture that is `extent` squares large."""
    tiles = "".join(
        _squares(colours == colour, f'fill="{fill_of(colour)}"')
        for colour in range(colours.max(initial=-1) + 1)
    )
    scale = f"scale({extent[1] / max(sample.shape[1], 1):g} {extent[0] / max(sample.shape[0], 1):g})"
    rules = [f"M0 {i}H{extent[1]:g}" for i in range(len(colours))] + [
        f"M{j} 0V{extent[0]:g}" for j in range(colours.shape[1])
    ]
    lines = (
        f'<path d="{"".join(rules)}" stroke="#888" stroke-opacity="0.6" vector-effect="non-scaling-stroke"/>'
    )
    fine = _squares(sample, f'opacity="0.3" transform="{scale}"')
    scaled = _canvas(extent, tiles + fine + lines * (max(colours.shape) <= 32))
    return figure(scaled, caption)
