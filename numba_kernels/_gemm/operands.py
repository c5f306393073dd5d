"""A dense product on the host, and ways to cut it into smaller ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._compiler import UserFunction, ceil_div
from .._runtime import Product, Tensor, merge_axes
from ..device._arguments import output_of
from ..device._output import Output
from .config import BLOCK
from .epilogues import for_kernels

_TENSORS = "a", "b", "out", "bias", "row_scales", "col_scales", "a_blocks", "b_blocks"
_BY_ROWS = "a", "out", "bias", "row_scales", "col_scales", "a_blocks"


class Groups(NamedTuple):
    offsets: Tensor
    along_k: bool  # else they are runs of the rows of A and of the output


@dataclass(frozen=True)
class Gemm:
    """out = epilogue(alpha * a @ b + beta * out + bias). All the tensors have the output's batch axes.

    The scales of rows and of columns are broadcast to the output's shape, as the bias is.
    """

    product: Product
    epilogue: UserFunction | None
    a: Tensor
    b: Tensor
    out: Tensor
    bias: Tensor | None
    row_scales: Tensor | None = None
    col_scales: Tensor | None = None
    a_blocks: Tensor | None = None  # (m, blocks of k)
    b_blocks: Tensor | None = None  # (blocks of k, blocks of n)
    groups: Groups | None = None  # then the inner batch axis numbers them

    @property
    def has_blocks(self) -> bool:
        return bool(self.a_blocks or self.b_blocks)

    def tensors(self, names: tuple[str, ...] = _TENSORS) -> dict[str, Any]:
        return {name: tensor for name in names if (tensor := getattr(self, name))}

    def by_rows(self) -> dict[str, Any]:
        """The tensors that have a row for each of the output's."""
        return self.tensors(_BY_ROWS)

    def output(self) -> Output:
        scales = self.row_scales, self.col_scales
        return output_of(
            self.out, self.product.alpha, self.product.beta, self.bias, for_kernels(self.epilogue), scales
        )

    def transposed(self) -> "Gemm":
        assert not self.has_blocks  # those of A and of B differ in shape
        swapped = self.b, self.a, self.out, self.bias, self.col_scales, self.row_scales
        tensors: Any = [tensor and tensor.transposed() for tensor in swapped]
        return replace(Gemm(self.product, self.epilogue, *tensors), groups=self.groups)

    def with_two_batch_axes(self) -> Iterator["Gemm"]:
        """Axes are merged where the strides allow. If more than two remain, the shortest are walked here."""
        tensors = self.tensors()
        merged = merge_axes(self.out.shape[:-2], *(tensor.strides[:-2] for tensor in tensors.values()))
        axes = [
            (1,) + (0,) * len(tensors),
            *sorted(tuple(number.item() for number in axis) for axis in zip(*merged, strict=True)),
        ]
        *walked, outer, inner = axes
        for index in np.ndindex(*(axis[0] for axis in walked)):
            parts = {}
            for n, (name, tensor) in enumerate(tensors.items(), 1):
                offset = sum(i * axis[n] for i, axis in zip(index, walked, strict=True))
                shape, strides = (
                    (outer[0], inner[0], *tensor.shape[-2:]),
                    (outer[n], inner[n], *tensor.strides[-2:]),
                )
                parts[name] = tensor.restrided(shape, strides, offset)
            yield replace(self, **parts)

    def halves(self, axis: int) -> Iterator["Gemm"]:
        """Cut along one of the output's four axes."""
        length = self.out.shape[axis]
        middle = 1 << (length - 1).bit_length() - 1  # a power of two keeps the second half aligned
        whole = {2: ("b", "b_blocks"), 3: ("a", "a_blocks")}.get(axis, ())
        for start, stop in (0, middle), (middle, length):
            parts = {
                name: t.part(start, stop, axis) for name, t in self.tensors().items() if name not in whole
            }
            if axis == 3 and self.b_blocks:
                parts["b_blocks"] = self.b_blocks.part(start // BLOCK, ceil_div(stop, BLOCK), axis)
            yield replace(self, **parts)
