"""A Blocked-ELL product on the host."""

from typing import NamedTuple

from .._runtime import Product, Tensor
from ..device import Output
from ..device._arguments import output_of
from .pattern import Facts


class Options(NamedTuple):
    product: Product
    facts: Facts
    conj_a: bool = False
    conj_b: bool = False
    transposed: bool = False  # the facts and the index are those of `Pattern.by_columns`


class Operands(NamedTuple):
    values: Tensor
    b: Tensor
    out: Tensor
    indices: Tensor  # the pattern's index
    bias: Tensor | None = None  # of the result's shape

    def output(self, product: Product, transposed: bool = False) -> Output:
        out, bias = (t.transposed() if t and transposed else t for t in (self.out, self.bias))
        return output_of(out, product.alpha, product.beta, bias)
