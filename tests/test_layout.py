import itertools

import numpy as np
import pytest

from numba_kernels import layout
from numba_kernels.layout import OutputTileLayout, Swizzled

SHAPES = [
    ("m16n8k4", "tf32"),
    ("m16n8k8", "tf32"),
    ("m16n8k8", "float16"),
    ("m16n8k16", "float16"),
    ("m16n8k16", "bfloat16"),
    ("m16n8k8", "float64"),
    ("m16n8k32", "int8"),
]


@pytest.mark.parametrize(("shape", "dtype"), SHAPES)
@pytest.mark.parametrize("operand", "abc")
def test_every_element_has_one_owner(shape, dtype, operand):
    fragment, depth = layout.mma_fragment(shape, operand, dtype), int(shape[6:])
    rows, cols = {"a": (16, depth), "b": (depth, 8), "c": (16, 8)}[operand]
    assert sorted(place for lane in range(32) for place in fragment.coords(lane)) == list(
        np.ndindex(rows, cols)
    )
    for place in np.ndindex(rows, cols):
        lane, element = fragment.owner(*place)
        assert fragment.coords(lane)[element] == place


@pytest.mark.parametrize(
    ("shape", "operand", "dtype", "expected"),
    [  # lane 7, from the PTX manual's figures
        ("m16n8k4", "a", "tf32", [(1, 3), (9, 3)]),
        ("m16n8k4", "b", "tf32", [(3, 1)]),
        ("m16n8k4", "c", "tf32", [(1, 6), (1, 7), (9, 6), (9, 7)]),
        ("m16n8k16", "a", "float16", [(1, 6), (1, 7), (9, 6), (9, 7), (1, 14), (1, 15), (9, 14), (9, 15)]),
        ("m16n8k16", "b", np.float16, [(6, 1), (7, 1), (14, 1), (15, 1)]),
        ("m16n8k16", "c", "float16", [(1, 6), (1, 7), (9, 6), (9, 7)]),
    ],
)
def test_known_coordinates(shape, operand, dtype, expected):
    assert layout.mma_fragment(shape, operand, dtype).coords(7) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: layout.mma_fragment("m8n8k1", "a", "float16"),
        lambda: layout.mma_fragment("m16n8k16", "d", "float16"),
        lambda: layout.mma_fragment("m16n8k4", "a", "float16"),
        lambda: layout.mma_fragment("m16n8k4", "a", "tf32").coords(32),
        lambda: layout.mma_fragment("m16n8k4", "a", "tf32").owner(0, 4),
        lambda: layout.bank_conflicts(range(31), 1),
        lambda: layout.bank_conflicts(range(32), 4),
        lambda: layout.bank_conflicts([0] * 32, 3),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError, match=r"expected|takes"):
        call()


@pytest.mark.parametrize(
    ("stride", "width", "expected"),
    [(4, 4, 0), (0, 4, 0), (8, 4, 1), (128, 4, 31), (132, 4, 0), (2, 2, 0), (16, 16, 0), (128, 16, 28)],
)
def test_bank_conflicts(stride, width, expected):
    assert layout.bank_conflicts([lane * stride for lane in range(32)], width) == expected


@pytest.mark.parametrize("cols", [16, 32, 64, 128])
def test_a_swizzle_is_a_permutation_without_conflicts(cols):
    tile = Swizzled(32, cols, np.dtype(np.float16))
    assert sorted(tile.offset(*place) for place in np.ndindex(32, cols)) == list(range(tile.size))
    for col in range(0, cols, 8):
        assert layout.bank_conflicts([2 * tile.offset(row, col) for row in range(32)], 16) == 0
    for row, col, down, across in itertools.product(range(16), (0, 8), (0, 8, 16), range(0, cols, 16)):
        assert tile.offset_beyond(row, col, down, across) == tile.offset(row + down, col + across)


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("width", [16, 32, 64, 128])
def test_the_output_tile_reads_what_was_written(width, warps):
    tile, accumulator, cells = (
        OutputTileLayout(width, warps),
        layout.mma_fragment("m16n8k16", "c", "float16"),
        {},
    )
    for thread, j, half, side in np.ndindex(32 * warps, width // 8, 2, 2):
        row, col = accumulator.coord(thread % 32, 2 * half + side)
        cells[tile.write_offset(thread, j, half) + side] = (thread // 32, row, 8 * j + col)
    assert sorted(cells) == list(range(tile.nbytes // 4))
    for thread, read, warp, i in np.ndindex(32 * warps, tile.reads, warps, 4):
        if tile.is_active(thread, read):
            row, col = tile.read_coord(thread, read)
            assert cells.pop(tile.read_offset(thread, read, warp) + i) == (warp, row, col + i)
    assert not cells
    if width >= 32:
        assert layout.bank_conflicts([4 * tile.write_offset(lane, 1, 0) for lane in range(32)], 8) == 0
        assert layout.bank_conflicts([4 * tile.read_offset(lane, 0, 1) for lane in range(32)], 16) == 0
