"""The Hopper kernel's stages. They are cut at run time, when the tile's width is known."""

from typing import Any

from numba_kernels import ptx
from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels.device import PipelineState, SharedTile, struct


@struct
class Stages:
    """`count` stages, `stride` elements apart. Each has a slice of A, and `cols` columns of one of B."""

    config: GemmConfig
    cols: Any
    count: Any
    stride: Any
    nbytes: Any  # that TMA brings to one
    lines: Any  # that a block loads of A's tile, and of B's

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
        full, (a_tile, b_tile) = state.acquire(self.nbytes), self.tiles(start, state.stage)
        a.load_share(a_tile, work.row, k, full, 0, across * self.lines[0], my_row)
        b.load_share(b_tile, k, work.col, full, self.cols, down * self.lines[1], my_column)
