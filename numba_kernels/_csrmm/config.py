"""What is compiled into the CSR kernels, and how the work is shared out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compiler import ceil_div, static
from .._runtime import Tensor, if_less, maximum, minimum
from .._sparse.semiring import CompiledSemiring

WARPS = 4  # in a block; they never wait for each other
TILE = 256  # the most entries that a warp has
STAGED = TILE + TILE // 32  # places in shared memory, with the padding
FEW = 256  # entries, up to which one launch by rows is quicker than three by tiles
ROWS_PER_WARP = 128  # of `csr_spmm_start`
STRIP_BYTES = 256  # of a row of B. The L2 cache holds more rows of a narrow strip, but each reads A anew
SAMPLED_LANES = 8  # at most, to one dot product: a cache line in each step
FEW_SAMPLED = 50_000  # entries, for each step along a row, up to which each gets a subwarp
SAMPLED_AHEAD = 4  # such steps, whose loads then go out together
CARRY_BYTES = 2**28  # past this much scratch memory, B's columns go in panels
_WARPS_PER_SM = 32  # tiles are made smaller until there are so many


@static
@dataclass(frozen=True)
class Options:
    """What the caller asked for, beyond the operands."""

    conj_a: bool = False
    conj_b: bool = False
    tf32: bool = False
    scales: bool = False  # whether alpha is other than 1
    adds_old: bool = False  # whether beta is other than 0
    masks: bool = False
    complement: bool = False
    keeps_old: bool = False  # where the mask leaves an element out; else that gets the identity


@static
@dataclass(frozen=True)
class SpmmConfig:
    """A subwarp of `lanes` lies across a strip of B, and each lane has a `piece` of so many columns."""

    ring: CompiledSemiring
    options: Options
    lanes: int
    piece: int
    ahead: int  # rows of B whose loads are under way at a time
    stores_pieces: bool

    @property
    def subwarps(self) -> int:
        return 32 // self.lanes

    @property
    def levels(self) -> int:
        """The steps of a scan over a warp's subwarps."""
        return self.subwarps.bit_length() - 1

    @property
    def strip(self) -> int:
        return self.lanes * self.piece

    @property
    def is_vector(self) -> bool:
        """Whether `csr_spmv_tiles` takes it, which gathers before it knows the rows, and so has no mask."""
        return self.strip == 1 and not self.options.masks

    @property
    def warp_bytes(self) -> int:
        if self.is_vector:
            return TILE * self.ring.dtype.itemsize
        return STAGED * (8 + self.ring.dtype.itemsize) + 15 & -16

    @property
    def blocks_per_sm(self) -> int:
        """Which limits the registers: wide sums need more."""
        if self.is_vector and self.ring.dtype.itemsize <= 4:
            return 12
        is_light = self.piece * self.ring.dtype.itemsize <= 16 and not self.options.masks
        return 8 if is_light and self.ring.dtype.itemsize <= 8 else 4


@static
@dataclass(frozen=True)
class SddmmConfig:
    """A subwarp of `lanes` lies along a row of X and one of Y, and each lane loads a `piece` at a time."""

    dtype: np.dtype  # of the sums
    tf32: bool
    lanes: int
    piece: int

    @property
    def levels(self) -> int:
        return self.lanes.bit_length() - 1


def _has_pieces(tensor: Tensor, piece: int) -> bool:
    """Whether so many neighbours in a row can always be moved by one instruction."""
    nbytes, is_number = piece * tensor.dtype.itemsize, tensor.dtype.kind not in "bc"
    is_packed = tensor.dtype.itemsize >= 4 or (tensor.dtype.itemsize == 2 and tensor.dtype.kind not in "iu")
    if not (is_number and is_packed and nbytes in (4, 8, 16)):
        return False
    return tensor.shape[1] % piece == 0 and tensor.has_aligned_rows(nbytes)


def _piece_of(*tensors: Tensor) -> int:
    return next((piece for piece in (8, 4, 2) if all(_has_pieces(each, piece) for each in tensors)), 1)


def _lanes_for(pieces: Any, most: int) -> int:
    return int(minimum(1 << maximum(pieces - 1, 0).bit_length(), most))


def spmm_config(ring: CompiledSemiring, options: Options, b: Tensor, out: Tensor) -> SpmmConfig:
    piece = _piece_of(b)
    nbytes = piece * b.dtype.itemsize
    lanes = _lanes_for(b.shape[1] // piece, min(STRIP_BYTES // nbytes, 32))
    has_room = lanes >= 4 and ring.dtype.itemsize <= 4 and not options.masks  # in registers
    ahead = 8 if piece * ring.dtype.itemsize <= (16 if has_room else 8) else 4
    return SpmmConfig(ring, options, lanes, piece, ahead, piece > 1 and _has_pieces(out, piece))


def sddmm_config(dtype: np.dtype, tf32: bool, x: Tensor, y: Tensor) -> SddmmConfig:
    piece = _piece_of(x, y)
    return SddmmConfig(dtype, tf32, _lanes_for(x.shape[1] // piece, SAMPLED_LANES), piece)


def samples_few(chosen: SddmmConfig, entries: int, width: int) -> bool:
    return entries <= FEW_SAMPLED * minimum(ceil_div(width, chosen.lanes * chosen.piece), SAMPLED_AHEAD)


def spmm_tile_size(chosen: SpmmConfig, entries: int, strips: int, multiprocessors: int) -> int:
    """Wide strips make long tiles, of which the last few would leave the GPU idle: they need more waves."""
    least = chosen.subwarps * chosen.ahead
    if chosen.lanes < 16:
        return tile_size(entries, strips, least, multiprocessors)
    most = if_less(entries * strips, 4 * TILE * _WARPS_PER_SM * multiprocessors, TILE // 2, TILE)
    return minimum(tile_size(entries * 8 // 5, strips, least, multiprocessors), most)


def tile_size(entries: int, strips: int, least: int, multiprocessors: int) -> int:
    """A power of two from `least` to `TILE`: the largest that leaves every multiprocessor enough warps."""
    share = ceil_div(entries * strips, _WARPS_PER_SM * multiprocessors)
    return minimum(maximum(1 << share.bit_length() >> 1, least), TILE)
