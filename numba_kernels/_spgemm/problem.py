"""The kernels' argument."""

from typing import Any

from .. import ptx
from .._compiler import convert, struct
from .._sparse.rows import Rows
from .plan import Plan


@struct
class Terms:
    """The products of the entries of A and B that follow a given pair, counted from there."""

    plan: Plan
    identity: Any
    a_values: Any
    b_values: Any
    a_tallies: Any
    b_tallies: Any

    def at(self, a_entry: Any, b_entry: Any) -> Any:
        plan = self.plan
        if plan.tallies:
            ptx.atomic_add(self.a_tallies + a_entry, 1)
            ptx.atomic_add(self.b_tallies + b_entry, 1)
        if not plan.reads_values:
            return plan.multiply(self.identity, self.identity)
        return plan.multiply(
            convert(self.a_values[a_entry], plan.dtype), convert(self.b_values[b_entry], plan.dtype)
        )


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

    def terms(self, a_entry: Any, b_entry: Any) -> Terms:
        a_values, b_values = self.a.values + a_entry, self.b.values + b_entry
        return Terms(self.plan, self.identity, a_values, b_values, self.out + a_entry, self.out + b_entry)

    def store(self, entry: Any, value: Any, found: Any) -> None:
        if self.plan.tallies:
            ptx.atomic_add(self.out + entry, value)
        else:
            self.out[entry] = value
        if self.plan.drops:
            self.found[entry] = found
