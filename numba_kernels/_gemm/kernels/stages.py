"""The Hopper kernel's stages. They are cut at run time, when the tile's width is known."""

from typing import Any

from numba_kernels import ptx
from numba_kernels._gemm.config_sm90 import BOX, STEP_BYTES, GemmConfig
from numba_kernels.device import PipelineState, SharedTile, rolled_range, struct


@struct
class Stages:
    """`count` stages, `stride` elements apart. Each has a slice of A, and up to `cols` of B's columns."""

    config: GemmConfig
    cols: Any
    count: Any
    stride: Any
    nbytes: Any  # that TMA brings to one
    lines: Any  # that a block loads of A's tile, and of B's
    streams_a: Any  # whether A is better kept out of the L2 cache

    def over(self, shared: Any) -> Any:
        """For a whole warp: where the first stage starts."""
        return ptx.pinned(ptx.shared_pointer(shared, self.config.a_layout.dtype, self.config.first_stage))

    def tiles(self, start: Any, stage: Any) -> tuple[SharedTile, SharedTile]:
        a, b = self.config.a_layout, self.config.b_layout
        data = start + stage * self.stride
        return SharedTile(a, data), SharedTile(b, data + a.size)

    def load(self, start: Any, state: PipelineState, a: Any, b: Any, work: Any, k: Any) -> None:
        """Start to fill a stage. The blocks of a cluster that need the same slice each multicast a share."""
        config = self.config
        rank = ptx.cluster_rank() if config.ring.cluster > 1 else 0
        down, across = rank // config.abreast, rank % config.abreast
        my_row, my_column = 0b11 << 2 * down, (0b101 if config.abreast == 2 else 0b11) << across
        a_tile, b_tile = self.tiles(start, state.stage)
        spared = (self.cols - work.cols) // BOX * BOX * STEP_BYTES if config.cuts_tiles else 0
        full = state.acquire(self.nbytes - spared)
        a.load_share(a_tile, work.row, k, full, 0, across * self.lines[0], my_row, self.streams_a)
        if config.cuts_tiles:
            for share in rolled_range(down * BOX, work.cols, config.ring.cluster * BOX):
                b.load_share(b_tile, k, work.col, full, 0, share, my_column)
        else:
            b.load_share(b_tile, k, work.col, full, self.cols, down * self.lines[1], my_column)
