"""The kernels' argument."""

from typing import Any

from .._compiler import convert, struct
from .._sparse.rows import Rows
from .plan import LONG, Plan


@struct
class Problem:
    """a @ b.T at the entries of `mask`. `out` and `found` have an element for each of those."""

    plan: Plan
    a: Rows
    b: Rows
    mask: Rows
    init: Any
    identity: Any
    out: Any
    found: Any

    def selects(self, entry: Any) -> Any:
        if self.plan.select is None:
            return True
        return self.plan.select(self.mask.values[entry])

    def is_long(self, a_length: Any, b_length: Any) -> Any:
        """Whether an entry with lists of these lengths is the search kernel's, and not the merge kernel's."""
        return self.plan.reorder and min(a_length, b_length) > 0 and a_length > LONG - b_length

    def term(self, a_entry: Any, b_entry: Any) -> Any:
        if not self.plan.reads_values:
            return self.plan.multiply(self.identity, self.identity)
        dtype = self.plan.dtype
        return self.plan.multiply(
            convert(self.a.values[a_entry], dtype), convert(self.b.values[b_entry], dtype)
        )

    def store(self, entry: Any, value: Any, found: Any) -> None:
        self.out[entry] = value
        if self.plan.drops:
            self.found[entry] = found
