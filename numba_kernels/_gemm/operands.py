"""A dense product on the host, and ways to cut it into smaller ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._compiler import UserFunction
from .._runtime import Product, Tensor, merge_axes


@dataclass(frozen=True)
class Gemm:
    """out = epilogue(alpha * a @ b + beta * out + bias). All the tensors have the output's batch axes."""

    product: Product
    epilogue: UserFunction | None
    a: Tensor
    b: Tensor
    out: Tensor
    bias: Tensor | None

    def transposed(self) -> "Gemm":
        a, b, out = self.b.transposed(), self.a.transposed(), self.out.transposed()
        return replace(self, a=a, b=b, out=out, bias=self.bias and self.bias.transposed())

    def with_two_batch_axes(self) -> Iterator["Gemm"]:
        """Axes are merged where the strides allow. If more than two remain, the shortest are walked here."""
        tensors = {name: tensor for name in ("a", "b", "out", "bias") if (tensor := getattr(self, name))}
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
        for cut in ((0, middle, axis), (middle, length, axis)):
            a, b = self.a if axis == 3 else self.a.part(*cut), self.b if axis == 2 else self.b.part(*cut)
            yield replace(self, a=a, b=b, out=self.out.part(*cut), bias=self.bias and self.bias.part(*cut))
