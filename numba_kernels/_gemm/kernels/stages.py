"""The Hopper kernel's stages, which are cut when the tile's width is known: at run time."""

from typing import Any

from numba_kernels import ptx
from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels.device import SharedTile, struct


@struct
class Stages:
    """`count` stages, `stride` bytes apart. Each has a slice of A, and `cols` columns of one of B."""

    config: GemmConfig
    cols: Any
    count: Any
    stride: Any
    nbytes: Any  # that TMA brings to one

    def tiles(self, shared: Any, stage: Any) -> tuple[SharedTile, SharedTile]:
        a, b, start = (
            self.config.a_layout,
            self.config.b_layout,
            self.config.first_stage + stage * self.stride,
        )
        return (
            SharedTile(a, ptx.shared_pointer(shared, a.dtype, start)),
            SharedTile(b, ptx.shared_pointer(shared, b.dtype, start + a.nbytes)),
        )
