"""A Blocked-ELL product on the host."""

from typing import NamedTuple

from .._runtime import Product, Tensor


class Options(NamedTuple):
    product: Product
    block_size: int
    index_base: int
    conj_a: bool
    conj_b: bool


class Operands(NamedTuple):
    """`starts`, `slots` and `block_columns` list the slots of `columns` that are not padding."""

    values: Tensor
    b: Tensor
    out: Tensor
    columns: Tensor
    starts: Tensor
    slots: Tensor
    block_columns: Tensor
