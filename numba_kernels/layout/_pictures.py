"""Pictures for notebooks, as SVG. They draw in the text's colour, and so suit light and dark themes."""

from html import escape

import numpy as np

_SIDE = 320  # pixels


def shaded_grid(shares: np.ndarray, caption: str) -> str:
    """A cell for each element, as dark as its share of 1; any share above 0 can be seen."""
    rows, cols = (max(length, 1) for length in shares.shape)
    scale = min(_SIDE / max(rows, cols), 24)
    levels = np.ceil(np.minimum(shares, 1) * 4).astype(int)
    paths = "".join(
        f'<path opacity="{0.1 + level / 5:.1f}" d="'
        + "".join(f"M{col} {row}h1v1h-1z" for row, col in np.argwhere(levels == level))
        + '"/>'
        for level in range(1, 5)
    )
    size = f'width="{max(cols * scale, 8):.0f}" height="{max(rows * scale, 8):.0f}"'
    return (
        f'<figure style="margin:0"><svg role="img" {size} viewBox="0 0 {cols} {rows}" '
        'preserveAspectRatio="none" fill="currentColor" shape-rendering="crispEdges" '
        f'style="border:1px solid #888">{paths}</svg>'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
