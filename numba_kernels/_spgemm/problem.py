"""The kernels' argument."""

from typing import Any

from .. import ptx
from .._compiler import convert, struct
from .._sparse.rows import Rows
from .plan import Plan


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

    def term(self, a_entry: Any, b_entry: Any) -> Any:
        if self.plan.tallies:
            ptx.atomic_add(self.out + a_entry, 1)
            ptx.atomic_add(self.out + b_entry, 1)
        if not self.plan.reads_values:
            return self.plan.multiply(self.identity, self.identity)
        dtype = self.plan.dtype
        return self.plan.multiply(
            convert(self.a.values[a_entry], dtype), convert(self.b.values[b_entry], dtype)
        )

    def store(self, entry: Any, value: Any, found: Any) -> None:
        if self.plan.tallies:
            ptx.atomic_add(self.out + entry, value)
        else:
            self.out[entry] = value
        if self.plan.drops:
            self.found[entry] = found
