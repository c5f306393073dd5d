"""The tables of `spmm_spread`, made once for each pattern.

A fragment is 16 x 16 of A, and so lies within one block or is all zeros. A slice is four fragments, one below
the other: what one `wgmma` takes of A.
"""

import numpy as np

from .._compiler import ceil_div


def list_places(
    entries: tuple[np.ndarray, ...], block_rows: int, cols: int, size: int
) -> tuple[dict[str, np.ndarray], int]:
    """The tables, and how many slices hold a block.

    "places" has a line for each block row, with each fragment's first column in the values, or -1.
    "needed" has a line for each 64 rows, with a bit for each slice that holds a block.
    """
    (block_row, slot, block_col), pieces = (each[:, None] for each in entries), np.arange(size // 16)
    fragments, width = block_col * len(pieces) + pieces, ceil_div(cols, 512) * 32
    places = np.full((block_rows, width), -1, np.int32)
    places[block_row, fragments] = slot * size + 16 * pieces
    needed = np.zeros((ceil_div(block_rows * size, 64), width), bool)
    needed[block_row * size // 64, fragments] = True
    bits = np.packbits(needed, axis=1, bitorder="little").view("<i4")
    return {"places": places, "needed": bits}, int(needed.sum())
