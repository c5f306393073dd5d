"""`cp.async`: copies from global to shared memory that run behind the thread's back (sm_80 and later)."""

from typing import Any

from .._compiler import Asm, instruction
from .memory import Pointer
from .threads import current_thread


# ".cg" passes L1 by: the data is about to be in shared memory.
@instruction(Asm("cp.async.cg.shared.global.L2::128B [$target], [$source], 16, $nbytes;", "p p r"))
def cp_async(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """Start to fill 16 aligned bytes: the first `nbytes` from `source`, the rest with zeros."""
    _start_copy(target, source, 16, nbytes)


@instruction(Asm("cp.async.ca.shared.global [$target], [$source], 16, $nbytes;", "p p r"))
def cp_async_through_l1(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """As `cp_async`. L1 keeps the rest of the 32-byte sector, for the copy that wants it next."""
    _start_copy(target, source, 16, nbytes)


def _element_text(target: Any, source: Any, nbytes: Any) -> Asm:
    if target.dtype != source.dtype or target.dtype.itemsize < 4:
        raise TypeError(f"got {target} and {source}; expected one type, of 4 bytes or more")
    return Asm(f"cp.async.ca.shared.global [$target], [$source], {target.dtype.itemsize}, $nbytes;", "p p r")


@instruction(_element_text)
def cp_async_element(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """As `cp_async`, for one element of 4, 8 or 16 bytes that is aligned to its size. It goes through L1."""
    _start_copy(target, source, target.dtype.itemsize, nbytes)


def _start_copy(target: Pointer, source: Pointer, size: int, nbytes: Any) -> None:
    thread = current_thread()
    thread.issue("cp.async", since=80)
    data = source.memory.read_for_copy(thread, source.address, int(nbytes), size)
    target.memory.require_alignment(target.address, size)
    access = target.memory.record(thread, target.address, size, "cp.async")

    def land(agent: int, time: int) -> None:
        target.memory.span(target.address, size).data[:] = data.ljust(size, b"\0")
        access.complete(agent, time)

    thread.copy_groups[-1].append(land)


@instruction(Asm("cp.async.commit_group;"))
def cp_async_commit() -> None:
    """Close this thread's current group of copies."""
    thread = current_thread()
    thread.issue("cp.async.commit_group", since=80)
    thread.copy_groups.append([])


@instruction(Asm("cp.async.wait_group $pending;", "n"))
def cp_async_wait(pending: Any) -> None:
    """Wait until at most `pending` of this thread's closed groups are under way."""
    thread = current_thread()
    thread.issue("cp.async.wait_group", since=80)
    while len(thread.copy_groups) - 1 > pending:
        for land in thread.copy_groups.pop(0):
            land(thread.agent, thread.time)


@instruction(Asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];", "p"))
def cp_async_mbarrier_arrive(barrier: Pointer) -> None:
    """Arrive once this thread's copies have landed, and meanwhile go on. Wait for them on that barrier."""
    thread = current_thread()
    thread.issue("cp.async.mbarrier.arrive", since=90)
    found = thread.block.memory_barrier(thread, barrier.address)
    for group in thread.copy_groups:
        while group:
            group.pop(0)(found.agent, found.phase + 1)
    found.arrive(thread)
