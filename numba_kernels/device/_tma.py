"""Matrices that Hopper's TMA moves a tile at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import static, static_range, struct
from .._runtime import RAGGED_EXTENT
from ..layout import Swizzled
from ._tiles import SharedTile


@static
@dataclass(frozen=True)
class TmaBoxes:
    """A tile moves as one box for each panel. In a cluster, each block loads its share of a box for all."""

    layout: Swizzled
    lines: int  # in one box
    cluster: int

    @property
    def nbytes(self) -> int:
        return self.lines * self.cluster * self.layout.line_length * self.layout.dtype.itemsize


@struct
class TmaTensor:
    """One matrix of a batch, behind a tensor map. Past its edges, loads give zeros and stores do nothing.

    One thread calls these methods. `boxes.nbytes` is what a load delivers to its barrier.
    """

    boxes: TmaBoxes
    map: Any
    last: Any  # the batch's last (outer, inner): along a broadcast axis, every index means 0
    outer: Any
    inner: Any

    def member(self, outer: Any, inner: Any) -> "TmaTensor":
        return TmaTensor(self.boxes, self.map, self.last, min(outer, self.last[0]), min(inner, self.last[1]))

    def prefetch(self) -> None:
        """Spare the first copy the wait for the tensor map."""
        ptx.prefetch_tensormap(self.map)

    def load(self, tile: SharedTile, row: Any, col: Any, barrier: Any, cols: Any = 0) -> None:
        """Start to copy the tile whose corner is (row, col); if its lines are rows, perhaps only `cols`."""
        share = ptx.cluster_rank() * self.boxes.lines if self.boxes.cluster > 1 else 0
        self.load_share(tile, row, col, barrier, cols, share, (1 << self.boxes.cluster) - 1)

    def load_share(
        self, tile: SharedTile, row: Any, col: Any, barrier: Any, cols: Any, share: Any, blocks: Any,
        passing: Any = False,
    ) -> None:  # fmt: skip
        """A box of each panel, from the tile's line `share` on, for the cluster's blocks that have a bit.

        If it is `passing`, and for one block only, it is the first to leave the L2 cache.
        """
        layout, outer, inner = tile.layout, self.outer, self.inner
        line, place = (col + share, row) if layout.by_columns else (row + share, col)
        for first in static_range(0, layout.line_length, layout.width):
            if first > 0 and cols and first >= cols and not layout.by_columns:
                break
            box = tile.data + (first * layout.lines + share * layout.width)
            if self.boxes.cluster == 1 and passing:
                ptx.tma_load(box, barrier, self.map, outer, inner, line, place + first, True)
            elif self.boxes.cluster == 1:
                ptx.tma_load(box, barrier, self.map, outer, inner, line, place + first, False)
            else:
                ptx.tma_load_multicast(blocks, box, barrier, self.map, outer, inner, line, place + first)

    def store(self, tile: SharedTile, row: Any, col: Any, passing: bool = False) -> None:
        """Start the reverse copy, as one group. Its writers must have called `fence_proxy_async`.

        What is `passing` is the first to leave the L2 cache, and so spares the factors there.
        """
        layout = tile.layout
        line, place = (col, row) if layout.by_columns else (row, col)
        for first in static_range(0, layout.line_length, layout.width):
            ptx.tma_store(
                tile.data + first * layout.lines,
                self.map,
                self.outer,
                self.inner,
                line,
                place + first,
                passing,
            )
        ptx.tma_store_commit()


@struct
class RaggedTensor:
    """A `TmaTensor` that a kernel can cut to any run of its rows.

    TMA knows only a tensor's own end. So the map's axis of rows is 2 ** 30 long, and the run is placed at the
    end of that. The two batch axes, of strides 2 ** 34 and 16 bytes, can add any number modulo 2 ** 64, and
    bring the address back to where the run really lies. The idea is from Triton and quack.
    """

    boxes: TmaBoxes
    map: Any
    start: Any  # of row 0; like the strides, an int64 that counts 16 bytes
    rows: Any
    row_stride: Any
    batch_strides: Any

    def _part(self, start: Any, rows: Any) -> "RaggedTensor":
        return RaggedTensor(self.boxes, self.map, start, rows, self.row_stride, self.batch_strides)

    def member(self, outer: Any, inner: Any) -> "RaggedTensor":
        offset = outer * self.batch_strides[0] + inner * self.batch_strides[1]
        return self._part(self.start + offset, self.rows)

    def run(self, first: Any, count: Any) -> "RaggedTensor":
        """`count` rows from `first` on, which must all be in the tensor."""
        return self._part(self.start + first * self.row_stride, count)

    def prefetch(self) -> None:
        ptx.prefetch_tensormap(self.map)

    def _placed(self) -> TmaTensor:
        back = self.start + (self.rows - RAGGED_EXTENT) * self.row_stride
        outer, inner = np.int32(back >> 30 & RAGGED_EXTENT - 1), np.int32(back & RAGGED_EXTENT - 1)
        return TmaTensor(self.boxes, self.map, (outer, inner), outer, inner)

    def _moved(self, tile: SharedTile, row: Any, col: Any) -> tuple[Any, Any]:
        """If the tile's lines are columns, `rows` counts the columns."""
        before = RAGGED_EXTENT - self.rows
        return (row, before + col) if tile.layout.by_columns else (before + row, col)

    def load(self, tile: SharedTile, row: Any, col: Any, barrier: Any) -> None:
        row, col = self._moved(tile, row, col)
        self._placed().load(tile, row, col, barrier)

    def load_share(
        self, tile: SharedTile, row: Any, col: Any, barrier: Any, cols: Any, share: Any, blocks: Any,
        passing: Any = False,
    ) -> None:  # fmt: skip
        row, col = self._moved(tile, row, col)
        self._placed().load_share(tile, row, col, barrier, cols, share, blocks, passing)

    def store(self, tile: SharedTile, row: Any, col: Any, passing: bool = False) -> None:
        row, col = self._moved(tile, row, col)
        self._placed().store(tile, row, col, passing)
