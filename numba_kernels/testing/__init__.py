"""References, error bounds and Hypothesis strategies for property tests. docs/device.md lists them."""

from ._attention import assert_attention, attention_reference
from ._bounds import assert_product, assert_within, product_reference, round_to_tf32, roundoff
from ._inputs import assert_guards_intact, laid_out, random_array, random_blocked, random_sparse
from ._sparse import assert_same_sparse, masked_reference
from ._strategies import architectures, arrays, blocked_matrices, generators, layouts, sparse_matrices

__all__ = [
    "architectures",
    "arrays",
    "assert_attention",
    "assert_guards_intact",
    "assert_product",
    "assert_same_sparse",
    "assert_within",
    "attention_reference",
    "blocked_matrices",
    "generators",
    "laid_out",
    "layouts",
    "masked_reference",
    "product_reference",
    "random_array",
    "random_blocked",
    "random_sparse",
    "round_to_tf32",
    "roundoff",
    "sparse_matrices",
]
