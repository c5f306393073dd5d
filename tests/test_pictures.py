"""What objects draw in a notebook."""

from xml.etree import ElementTree

import numpy as np
import pytest
from numba import cuda

import numba_kernels as nk


def drawn(thing):
    return ElementTree.fromstring(f"<div>{thing._repr_html_()}</div>")


def cells(picture, number=0):
    return [cell.findtext("text") for cell in picture.findall("figure")[number].iter("g")]


def test_a_fragment_shows_each_elements_lane():
    fragment = nk.layout.mma_fragment("m16n8k16", "a", "float16")
    assert cells(drawn(fragment)) == [str(fragment.owner(*place)[0]) for place in np.ndindex(16, 16)]


@pytest.mark.parametrize(
    ("layout", "first_column", "passes"),
    [
        (nk.layout.Swizzled(8, 64, "float16"), range(0, 32, 4), "1 pass."),
        (nk.layout.Swizzled(64, 8, "float16", by_columns=True), range(0, 32, 4), "1 pass."),
        (nk.layout.Padded(8, 64, "float16", 0), [0] * 8, "8 passes."),
        (nk.layout.Padded(8, 8, "float32", 1), np.arange(8) * 9 % 32, "1 pass."),
    ],
)
def test_a_tile_shows_its_banks(layout, first_column, passes):
    assert cells(drawn(layout))[::8] == list(map(str, first_column))
    assert drawn(layout).findtext("figure/figcaption").endswith(passes)


@pytest.mark.parametrize("width", [16, 32, 128])
def test_the_output_tile_shows_a_writer_and_a_reader_for_every_place(width):
    picture, shown = drawn(nk.layout.OutputTileLayout(width, 4)), min(width, 32)
    assert [len(cells(picture, n)) for n in (0, 1)] == [8 * shown, 4 * shown]
    assert all(cells(picture, 0)) and all(cells(picture, 1))


@pytest.mark.parametrize("as_array", [False, True])
def test_a_mask_shows_its_skipped_tiles(backend, as_array):
    mask = np.tri(300, 130, dtype=bool) if as_array else lambda b, h, i, j: j <= i
    caption = drawn(nk.plan_mask(mask, (300, 130))).findtext("figure/figcaption")
    assert (
        "Of 6 tiles of 128 x 128, 1 are skipped (blank), 2 are masked element by element (orange) and 3 need"
        in caption
    )


def test_empty_things_draw():
    with nk.trace() as trace:
        plan = nk.plan_mask(np.ones((0, 5), bool), (0, 5))
    assert "0 launches" in trace._repr_html_() and "Of 0 tiles" in plan._repr_html_()


def test_a_trace_shows_counts_and_lines_and_escapes_names():
    def kernel():
        cuda.shared.array(1024, np.float32)[cuda.threadIdx.x << 5] = 1

    kernel.__name__ = "<script>&"
    with nk.trace() as trace:
        nk.simulate(kernel)[1, 32]()
    for picture in (drawn(trace), drawn(trace.launches[0])):
        text = " ".join(picture.itertext())
        assert (
            "<script>&" in text
            and "1 st.shared" in text
            and "4,096 static" in text
            and "of test_pictures.py: cuda.shared" in text
        )
        assert not list(picture.iter("script"))
    assert "<lambda>" in "".join(drawn(nk.plan_mask(lambda b, h, i, j: j < i, (2, 2))).itertext())
