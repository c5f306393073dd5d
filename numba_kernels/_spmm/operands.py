"""A Blocked-ELL product on the host."""

from typing import NamedTuple

from .._runtime import Product, Tensor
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
