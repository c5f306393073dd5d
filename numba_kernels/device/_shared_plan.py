"""Dividing a block's dynamic shared memory, on the host."""

from typing import Any

from .. import _dtypes
from .._compiler import ceil_div
from ._ring import Ring
from ._staged_output import Staging, staging_layout
from ._tiles import Tiles


class SharedPlan:
    """Hands out places one after the other. Launch the kernel with `nbytes` of dynamic shared memory."""

    def __init__(self) -> None:
        self.nbytes = 0

    def _take(self, nbytes: int, alignment: int) -> int:
        start = ceil_div(self.nbytes, alignment) * alignment
        self.nbytes = start + nbytes
        return start

    def tiles(self, layout: Any, count: int = 1) -> Tiles:
        """Room for `count` tiles; in the kernel, `.at(index)` gives one."""
        alignment = 1024 if layout.is_swizzled else 128  # the period of the widest swizzle, and TMA's need
        return Tiles(layout, count, self._take(count * layout.nbytes, alignment))

    def staging(self, cols: int, dtype: Any, warps: int) -> Staging:
        """Room for the first `warps` warps to send 16 x `cols` each through a `StagedOutput`."""
        return Staging(self.tiles(staging_layout(cols, _dtypes.parse(dtype)), 2 * warps), 2)

    def ring(
        self, stages: int, consumer_warps: int, cluster: int = 1, every_lane: bool = False, producers: int = 1
    ) -> Ring:
        if every_lane and cluster > 1:
            raise ValueError(f"cluster is {cluster}; with every_lane, expected 1")
        return Ring(stages, consumer_warps, cluster, every_lane, self._take(2 * stages * 8, 8), producers)
