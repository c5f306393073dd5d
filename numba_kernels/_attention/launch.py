"""What the forward and the backward launches share."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import Call, Tensor, as_int32, as_scalar, if_less, maximum, minimum, suits_tensor_map
from ..device._arguments import can_stage, divisor_of, matrix_of, output_of, ragged_tensor_of, tma_tensor_of
from ..device._staged_output import StagedOutput, Staging
from ..layout import Swizzled
from . import sequences
from .config import PLAN_TILE, Features
from .functions import argument_of
from .kernels.features import FeatureArgs
from .kernels.paged import Pages
from .kernels.scheduler import AttentionParams
from .mask_plan import find_tables
from .request import Request, seed_words

_UNUSED = np.int32(0)


class Launcher:
    """`tensors` are on the call's device, and have four axes where attention's own arrays are concerned."""

    def __init__(self, call: Call, request: Request, tensors: dict[str, Tensor]) -> None:
        self.call, self.request, self.tensors = call, request, tensors
        self.sequences, self.heads, self.queries, self.keys = request.shape
        self.key_heads, self.dtype = tensors["k"].shape[1], _dtypes.widened(request.dtype)
        self.dim, self.value_dim = (int(tensors[name].shape[3]) for name in "qv")  # kernels depend on these
        self.features = Features(
            self.dtype,
            wide=request.dtype.itemsize > 2,
            has_lengths=request.packs_queries or bool(tensors.keys() & {"q_lengths", "kv_lengths"}),
            varlen=request.packs_queries,
            paged=request.form == "paged",
            has_left=request.left is not None,
            has_right=request.right is not None,
            top_left=request.top_left,
            scale_is_positive=request.scale > 2**-100,
            softcap=request.softcap is not None,
            alibi="alibi_slopes" in tensors,
            sinks="sinks" in tensors,
            dropout=request.dropout > 0,
            mask=request.mask and request.mask.compiled,
            bias=request.bias and request.bias.compiled,
        )
        self.extents: Any = _UNUSED
        if self.features.has_lengths:
            totals = self.queries, self.keys
            self.extents = sequences.extents_by_kernel(call, self.features, self.sequences, totals, tensors)
        self.tensor_cores = request.dtype == _dtypes.float16 or (
            request.dtype == _dtypes.bfloat16 and call.arch.number >= 80
        )
        for name in ("q", "k", "v", "dout") if self.tensor_cores else ():
            if name in tensors:
                tensors[name] = call.with_aligned_rows(tensors[name], request.dtype)

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.heads // maximum(self.key_heads, 1)

    @property
    def reach(self) -> int:
        """How many keys all the queries together can see."""
        left = self.request.left
        return self.keys if left is None else minimum(self.keys, left + self.queries)

    @property
    def changes_scores(self) -> bool:
        return self.features.modifies or self.features.dropout

    @property
    def is_plain(self) -> bool:
        """Whether the kernel needs no registers for options, and its tiles need not fit a mask's plan."""
        return not (self.changes_scores or self.features.mask)

    @property
    def suits_hopper(self) -> bool:
        """A box of TMA is a multiple of 8 rows, and only a whole block can probe a mask."""
        features = self.features
        inputs = [self.tensors[name] for name in ("q", "k", "v", "dout") if name in self.tensors]
        able = self.call.arch.has_wgmma and self.tensor_cores and not (features.varlen and features.mask)
        return able and all(map(suits_tensor_map, inputs)) and not (features.paged and inputs[1].shape[2] % 8)

    @property
    def has_many_short_heads(self) -> bool:
        """Those would fill at most half of each of Hopper's tiles, and a block takes its tiles in turn."""
        if self.features.varlen or self.features.paged or self.features.mask:
            return False
        sizes = self.queries, self.keys, self.dim, self.value_dim
        return bool(if_less(64, maximum(*sizes), 0, self.sequences * self.heads) >= 256)

    def fill_unused_tokens(self, **values: float) -> None:
        """Packed results have rows that belong to no sequence."""
        if self.features.varlen:
            sequences.fill_unused(self.call, self.extents, self.tensors, values)

    def keys_matrix(self, name: str) -> Any:
        """k or v, for a kernel that may be reading pages."""
        if not self.features.paged:
            return self.matrix(name)
        matrix = matrix_of(self.tensors[name])
        table, size = matrix_of(self.tensors["page_table"]), divisor_of(matrix.rows.item())
        return Pages(matrix, table, size, _UNUSED, _UNUSED, matrix.cols, matrix.row_stride, matrix.col_stride)

    def plan_mask(self) -> None:
        """Find the hidden tiles, unless the caller has, or there is only one.

        The lengths of packed sequences are not known here, so their kernels probe instead.
        """
        mask, shape = self.request.mask, self.request.shape
        if (
            mask
            and "query_table" not in self.tensors
            and not self.features.varlen
            and maximum(*shape[2:]) > PLAN_TILE
        ):
            self.tensors["query_table"], self.tensors["key_table"] = find_tables(
                self.call, mask, self.tensors, shape
            )
        self.features = replace(
            self.features, planned="query_table" in self.tensors, probes=bool(mask) and self.features.varlen
        )

    def batched(self, tensor: Tensor) -> Tensor:
        """Packed sequences all lie in the one batch entry."""
        return tensor.broadcast_to((self.sequences, *tensor.shape[1:])) if self.features.varlen else tensor

    def matrix(self, name: str) -> Any:
        return matrix_of(self.batched(self.tensors[name]))

    def output(self, name: str, scale: float = 1, staging: Staging | None = None) -> Any:
        return self.output_to(self.batched(self.tensors[name]), scale, staging)

    def output_to(self, tensor: Tensor, scale: float = 1, staging: Staging | None = None) -> Any:
        out = output_of(tensor, as_scalar(self.dtype, scale), self.dtype.type(0))
        if staging and tensor.dtype == staging.tiles.layout.dtype and can_stage(tensor):
            return StagedOutput(out, self.for_tma(tensor, staging.tiles.layout), staging)
        return out

    def for_tma(self, tensor: Tensor, layout: Swizzled) -> Any:
        """A ragged map costs attention about 2%, so it is for lengths only."""
        return (ragged_tensor_of if self.features.has_lengths else tma_tensor_of)(tensor, layout)

    def widest(self, by_keys: bool = True) -> int:
        """The longest row among the gradients that a pass forms."""
        return max(self.dim, self.value_dim * by_keys, 1)

    def gradients(self, by_keys: bool, dbias: Tensor | None, staging: Staging | None = None) -> Any:
        """A backward pass's outputs: dq or dk, dv, and dbias."""
        dx = self.output("dk" if by_keys else "dq", self.request.scale, staging)
        return dx, self.output("dv", 1, staging) if by_keys else dx, matrix_of(dbias) if dbias else _UNUSED

    def group_splits(self, key_rows: int, wanted: int) -> int:
        """Into how many groups to cut a key head's query heads, for `wanted` tiles of `key_rows` keys."""
        group = int(self.group)
        tiles = (
            self.key_heads * ceil_div(self.keys, key_rows) * (1 if self.features.varlen else self.sequences)
        )
        splits = max(group, 1)
        for fewer in range(group - 1, 0, -1):
            if group % fewer == 0:
                splits = if_less(tiles * fewer, wanted, splits, fewer)
        return splits

    def params(
        self, rows: int, num_splits: int, apart: bool = False, **changes: Any
    ) -> tuple[AttentionParams, int]:
        """The kernel's common argument for tiles of `rows` rows, and the number of its work tiles.

        With `apart`, a packed launch only splits the keys, and leaves each query head its own tiles.
        """
        features = replace(self.features, **changes)
        heads = self.key_heads if features.packed and not apart else self.heads
        if features.by_keys:
            heads = self.tensors["dk"].shape[1]  # a multiple of the key heads; see `backward.py`
        group, sharing = self.heads // maximum(heads, 1), heads // maximum(self.key_heads, 1)
        length = self.keys if features.by_keys else self.queries * group if features.packed else self.queries
        tiles = length // rows + self.sequences if features.varlen else ceil_div(length, rows)
        count = (
            (1 if features.varlen else self.sequences)
            * heads
            * tiles
            * num_splits
            * minimum(self.sequences, 1)
        )
        if count >= 2**31 - 2**16:
            raise ValueError(f"the problem has {count:,} tiles; expected fewer than 2 ** 31")
        sizes: Any = (as_int32(self.queries), as_int32(self.keys), self.extents, as_int32(self.sequences))
        sizes += (as_int32(maximum(group, 1)),)
        divisors: Any = (divisor_of(maximum(n, 1)) for n in (sharing, heads, tiles, num_splits))
        args = self._feature_args(features)
        return AttentionParams(features, args, *sizes, *divisors), count

    def _feature_args(self, features: Features) -> FeatureArgs:
        request, tensors, number = self.request, self.tensors, partial(as_scalar, self.dtype)
        mask_args, bias_args = (
            tuple(map(argument_of, function.values(tensors, request.shape))) if function else ()
            for function in (request.mask, request.bias)
        )
        table = tensors["key_table" if features.by_keys else "query_table"] if features.planned else None
        seed = tensors.get("seed")
        return FeatureArgs(
            number(request.scale),
            as_int32(request.left if features.has_left else 0),
            as_int32(request.right if features.has_right else 0),
            number(request.softcap or 0),
            matrix_of(tensors["alibi_slopes"].broadcast_to(request.shape[:2])) if features.alibi else _UNUSED,
            matrix_of(tensors["sinks"].with_axis(1)) if features.sinks else _UNUSED,
            mask_args,
            bias_args,
            matrix_of(table.broadcast_to(request.shape[:2] + table.shape[2:])) if table else _UNUSED,
            seed.restrided((2,), None, 0, np.dtype(np.uint32)) if seed else seed_words(request.seed),
            request.threshold,
            number(request.kept_scale),
        )
