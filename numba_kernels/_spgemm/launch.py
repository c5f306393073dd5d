"""From a masked product to its launches."""

from collections.abc import Callable
from typing import Any

from .. import _dtypes
from .._compiler import ceil_div
from .._dtypes import int32
from .._runtime import Call, Tensor, as_int32, maximum, minimum, prepared
from .._runtime.products import MAX_LENGTH
from .._sparse.scans import prefix_sums
from ..device._csr import CsrMatrix
from . import config, cpu
from .config import MaskedConfig
from .kernels.bins import Bins
from .kernels.hash_table import masked_hash
from .kernels.merge import masked_merge, masked_merge_hubs
from .kernels.product import MaskedProduct
from .kernels.search import masked_search
from .kernels.subwarps import masked_subwarps


def masked_values(
    call: Call,
    chosen: MaskedConfig,
    factors: tuple[CsrMatrix, CsrMatrix],
    mask: CsrMatrix,
    init: Any,
    identity: Any,
    out: Tensor,
    report: Callable[[int], None] | None = None,
) -> Tensor:
    """Fill `out` with a @ b.T at the mask's entries. If `chosen` drops any, gives which had a shared k.

    The entries go in bands, which bounds the scratch memory. `report` gets each one's size when it has run.
    """
    entries = mask.columns.size
    found = call.empty((entries if chosen.drops or call.backend == "cpu" else 0,), _dtypes.bool_)
    product = MaskedProduct(chosen, *factors, mask, init, identity, out, found)
    band = config.CPU_BAND if call.backend == "cpu" else config.BAND
    for first in range(0, entries, band):
        last = min(first + band, entries)
        if call.backend == "cpu":
            cpu.masked_product(product, first, last)
        else:
            with call.scope():
                _launch_band(call, product, first, last)
        if report and entries > band:  # for a single band, the wait would only leave the GPU idle
            call.wait()
            report(last - first)
    return found


@prepared
def _launch_band(call: Call, product: MaskedProduct, first: int, last: int) -> None:
    entries, rows = last - first, product.mask.count.item()
    if product.config.reorder and config.is_small(product.a, product.b, product.mask):
        call.each(masked_subwarps, config.SUBWARP * entries, product, as_int32(first), as_int32(last))
        return
    owners = product.a.count.item() + product.b.count.item()
    is_worth_it = product.a.columns.size + product.b.columns.size > config.LONG and owners <= MAX_LENGTH
    sharing = config.sharing_of(product.config.reorder and is_worth_it)
    records, counts = (
        call.empty((4 * entries * sharing.bins,), int32),
        call.zeros((owners + 2) * sharing.bins, int32),
    )
    counters = counts.part(maximum(counts.size - 2, 0), counts.size)
    bins = Bins(sharing, as_int32(first), as_int32(last), records, counts, counters, counts, counts, counts)
    group = config.group_size(rows, product.mask.columns.size)
    call.each(masked_merge, rows * group, product, bins, as_int32(group))
    if minimum(product.mask.columns.size, product.b.count.item()) > config.HUB:
        call.each(masked_merge_hubs, 32 * ceil_div(entries, config.HUB), product, bins)
    if not sharing.bins:
        return
    most_tasks = entries // sharing.task + minimum(entries // sharing.fewest, owners)
    bins.starts, bins.filed = prefix_sums(call, counts.part(0, owners)), call.empty((entries,), int32)
    bins.tasks = call.empty((2 * most_tasks,), int32)
    call.launch(
        masked_search,
        (product, bins),
        ceil_div(entries, 128),
        128,
        blocks_per_sm=8 if product.config.dtype.itemsize <= 4 else 4,
    )
    per_sm = config.tables_per_sm(sharing, product.config.dtype, call.arch)
    blocks = minimum(most_tasks, per_sm * call.multiprocessors)
    call.launch(masked_hash, (product, bins), blocks, sharing.threads, config.TABLE_BYTES + 16, per_sm)
