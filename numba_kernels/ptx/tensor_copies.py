"""Hopper's Tensor Memory Accelerator (TMA): one thread moves a box between global and shared memory.

A box's corner is (outer, inner, row, col) in a `TensorMap`. What lies outside the tensor is read as zeros,
and is not written.
"""

from functools import cache
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, instruction
from .memory import Pointer
from .threads import SimulationError, current_thread

_CORNER = "[$tensor_map, {$col, $row, $inner, $outer}]"
_LOAD = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
_PASSING = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"


def swizzle(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    """The bits that count 128-byte lines are XORed into those that count 16-byte chunks."""
    return addresses ^ (addresses >> 3 & row_bytes - 16)


@cache
def _box_bytes(start: int, rows: int, row_bytes: int) -> tuple[np.ndarray, list[int]]:
    """Where each byte of a box lies in shared memory, and the 16-byte cells that it covers."""
    if start % 128:
        raise SimulationError(f"a box starts at byte {start} of shared memory; expected a multiple of 128")
    places = swizzle(start + np.arange(rows * row_bytes), row_bytes)
    return places, np.unique(places // 16).tolist()


def _box(tensor_map: Any, shared: Pointer, outer: Any, inner: Any, row: Any, col: Any) -> tuple[Any, ...]:
    """The part of the box that is inside the tensor, and then `_box_bytes`."""
    itemsize = tensor_map.tensor.dtype.itemsize
    if min(outer, inner, row, col) < 0 or col * itemsize % 16:
        raise SimulationError(
            f"a box's corner is {outer, inner, row, col}; expected it inside, aligned to 16 bytes"
        )
    inside = tensor_map.rows_from(int(outer), int(inner), int(row))[:, col : col + tensor_map.cols]
    return inside, *_box_bytes(shared.address, tensor_map.rows, tensor_map.cols * itemsize)


def _load(blocks: list[Any], target: Pointer, barrier: Pointer, tensor_map: Any, *corner: Any) -> None:
    thread = current_thread()
    thread.issue("cp.async.bulk.tensor", since=90)
    inside, places, cells = _box(tensor_map, target, *corner)
    thread.log.add_rows(thread, inside, "ld")
    box = np.zeros((tensor_map.rows, tensor_map.cols), inside.dtype)
    box[: inside.shape[0], : inside.shape[1]] = _dtypes.round_to_tf32(inside) if tensor_map.rounds else inside
    for block in blocks:
        # The bytes land at once, but only a thread that has seen this phase end may touch them.
        found = block.memory_barrier(thread, barrier.address)
        block.shared.record_bulk(thread, cells, "tensor load").complete(found.agent, found.phase + 1)
        block.shared.data[places] = box.view(np.uint8).ravel()
        found.deliver(box.nbytes)


def _load_text(*arguments: Any) -> Asm:
    operands = f"[$target], {_CORNER}, [$barrier]"
    if not arguments[-1].literal_value:
        return Asm(f"{_LOAD} {operands};", "p p p r r r r -")
    return Asm(f"{{ {_PASSING} {_LOAD}.L2::cache_hint {operands}, policy; }}", "p p p r r r r -")


@instruction(_load_text)
def tma_load(
    target: Pointer,
    barrier: Pointer,
    tensor_map: Any,
    outer: Any,
    inner: Any,
    row: Any,
    col: Any,
    passing: bool,
) -> None:
    """Start a copy to shared memory, whose bytes count towards the mbarrier's current phase."""
    _load([current_thread().block], target, barrier, tensor_map, outer, inner, row, col)


@instruction(
    Asm(
        f"{{ .reg .b16 m; cvt.u16.u32 m, $blocks; "
        f"{_LOAD}.multicast::cluster [$target], {_CORNER}, [$barrier], m; }}",
        "r p p p r r r r",
    )
)
def tma_load_multicast(
    blocks: Any,
    target: Pointer,
    barrier: Pointer,
    tensor_map: Any,
    outer: Any,
    inner: Any,
    row: Any,
    col: Any,
) -> None:
    """`tma_load` into each block of the cluster whose bit is set in `blocks`, with one read of the source."""
    chosen = [block for block in current_thread().block.cluster.blocks if blocks >> block.rank & 1]
    _load(chosen, target, barrier, tensor_map, outer, inner, row, col)


def _store_text(*arguments: Any) -> Asm:
    store = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
    if not arguments[-1].literal_value:
        return Asm(f"{store} {_CORNER}, [$source];", "p p r r r r -")
    return Asm(f"{{ {_PASSING} {store}.L2::cache_hint {_CORNER}, [$source], policy; }}", "p p r r r r -")


@instruction(_store_text)
def tma_store(
    source: Pointer, tensor_map: Any, outer: Any, inner: Any, row: Any, col: Any, passing: bool
) -> None:
    """Start a copy from shared memory. Each thread that wrote the box must have called `fence_proxy_async`.

    What is `passing` is the first to leave the L2 cache.
    """
    thread = current_thread()
    thread.issue("cp.async.bulk.tensor", since=90)
    inside, places, cells = _box(tensor_map, source, outer, inner, row, col)
    access = source.memory.record_bulk(thread, cells, "tensor store", reader=thread)
    box = source.memory.data[places].view(inside.dtype).reshape(tensor_map.rows, tensor_map.cols)
    values = box[: inside.shape[0], : inside.shape[1]]
    site = thread.log.add_rows(thread, inside, "st", values=values)

    def land() -> None:
        thread.log.add_rows(thread, inside, "st", site, values)
        inside[...] = values
        access.complete(thread.agent, thread.time)

    thread.store_groups[-1].append(land)


@instruction(
    Asm(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[$target], [$source], $nbytes, [$barrier];",
        "p p p r",
    )
)
def cp_async_bulk(target: Pointer, barrier: Pointer, source: Pointer, nbytes: Any) -> None:
    """`tma_load` for a plain run of memory. The addresses and the size are multiples of 16."""
    thread = current_thread()
    thread.issue("cp.async.bulk", since=90)
    for pointer in (target, source, source + nbytes // source.dtype.itemsize):
        pointer.memory.require_alignment(pointer.address, 16)
    found, first = thread.block.memory_barrier(thread, barrier.address), target.address // 16
    access = target.memory.record_bulk(thread, list(range(first, first + nbytes // 16)), "tensor load")
    access.complete(found.agent, found.phase + 1)
    target.memory.span(target.address, nbytes)[:] = source.memory.span(source.address, nbytes)
    thread.log.add_rows(thread, source.memory.span(source.address, nbytes)[None], "ld")
    found.deliver(int(nbytes))


def _send(mnemonic: str, target: Pointer, source: Pointer, nbytes: Any, adds: bool) -> None:
    thread, first = current_thread(), source.address // 16
    thread.issue(mnemonic, since=90)
    for pointer in (target, source, source + nbytes // source.dtype.itemsize):
        pointer.memory.require_alignment(pointer.address, 16)
    cells = list(range(first, first + nbytes // 16))
    access = source.memory.record_bulk(thread, cells, "tensor store", reader=thread)
    old, new = (p.memory.span(p.address, int(nbytes)).view(p.dtype) for p in (target, source))
    operation = "atom" if adds else "st"
    site = thread.log.add_rows(thread, old[None], operation)

    def land() -> None:
        thread.log.add_rows(thread, old[None], operation, site)
        old[:] = old + new if adds else new
        access.complete(thread.agent, thread.time)

    thread.store_groups[-1].append(land)


@instruction(Asm("cp.async.bulk.global.shared::cta.bulk_group [$target], [$source], $nbytes;", "p p r"))
def cp_async_bulk_store(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """`tma_store` for a plain run of memory. The addresses and the size are multiples of 16."""
    _send("cp.async.bulk", target, source, nbytes, False)


def _add_text(target: Any, source: Any, nbytes: Any) -> Asm:
    if not target.dtype == source.dtype == _dtypes.float32:
        raise TypeError(f"got {target} and {source}; expected pointers to float32")
    reduce = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
    return Asm(f"{reduce} [$target], [$source], $nbytes;", "p p r")


@instruction(_add_text)
def cp_async_bulk_add(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """As `cp_async_bulk_store`, but each float32 is added atomically to what is there."""
    _send("cp.reduce.async.bulk", target, source, nbytes, True)


@instruction(Asm("cp.async.bulk.commit_group;"))
def tma_store_commit() -> None:
    """Close this thread's current group of stores."""
    thread = current_thread()
    thread.issue("cp.async.bulk.commit_group", since=90)
    thread.store_groups.append([])


@instruction(Asm("cp.async.bulk.wait_group.read $pending;", "n"))
def tma_store_wait(pending: Any) -> None:
    """Wait until at most `pending` of this thread's closed groups are still reading shared memory."""
    thread = current_thread()
    thread.issue("cp.async.bulk.wait_group", since=90)
    while len(thread.store_groups) - 1 > pending:
        for land in thread.store_groups.pop(0):
            land()


@instruction(Asm("cp.async.bulk.wait_group $pending;", "n"))
def tma_store_wait_written(pending: Any) -> None:
    """As `tma_store_wait`, until the groups have also written global memory."""
    tma_store_wait(pending)


@instruction(Asm("fence.proxy.async.shared::cta;"))
def fence_proxy_async() -> None:
    """Show TMA and `wgmma` the writes to shared memory that this thread has made, or waited for."""
    thread = current_thread()
    thread.issue("fence.proxy.async", since=90)
    thread.fences, thread.seen_at_proxy_fence = thread.fences + 1, thread.clock


@instruction(Asm("prefetch.tensormap [$tensor_map];", "p"))
def prefetch_tensormap(tensor_map: Any) -> None:
    """Spare the first copy the wait for its own description."""
    current_thread().issue("prefetch.tensormap", since=90)
