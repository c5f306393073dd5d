"""The masked product as its kernels see it."""

from typing import Any

from numba_kernels import ptx
from numba_kernels._spgemm.config import TOTALS, MaskedConfig
from numba_kernels.device import CsrMatrix, convert, struct


@struct
class Terms:
    """The products of the entries of A and B that follow a given pair, counted from there."""

    config: MaskedConfig
    identity: Any
    a_values: Any
    b_values: Any
    a_tallies: Any
    b_tallies: Any

    def at(self, a_entry: Any, b_entry: Any) -> Any:
        config = self.config
        if config.tallies:
            ptx.atomic_add(self.a_tallies + a_entry, 1)
            ptx.atomic_add(self.b_tallies + b_entry, 1)
        if not config.reads_values:
            return config.multiply(self.identity, self.identity)
        return config.multiply(
            convert(self.a_values[a_entry], config.dtype), convert(self.b_values[b_entry], config.dtype)
        )


@struct
class MaskedProduct:
    """a @ b.T at the entries of `mask`. `out` and `found` have an element for each of those."""

    config: MaskedConfig
    a: CsrMatrix
    b: CsrMatrix
    mask: CsrMatrix
    init: Any
    identity: Any
    out: Any
    found: Any

    def selects(self, entry: Any) -> Any:
        if self.config.select is None:
            return True
        return self.config.select(self.mask.values[entry])

    def terms(self, a_entry: Any, b_entry: Any) -> Terms:
        a_values, b_values = self.a.values + a_entry, self.b.values + b_entry
        return Terms(self.config, self.identity, a_values, b_values, self.out + a_entry, self.out + b_entry)

    def store(self, entry: Any, value: Any, found: Any) -> None:
        if self.config.totals:
            if found:
                ptx.atomic_add(self.out + entry % TOTALS, value)
        elif self.config.tallies:
            ptx.atomic_add(self.out + entry, value)
        else:
            self.out[entry] = value
        if self.config.drops:
            self.found[entry] = found
