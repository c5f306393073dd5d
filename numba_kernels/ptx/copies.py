"""`cp.async`: copies from global to shared memory that run behind the thread's back (sm_80 and later)."""

from typing import Any

from .._compiler import Asm, instruction
from .memory import Pointer
from .threads import current_thread


# ".cg" passes L1 by: the data is about to be in shared memory.
@instruction(Asm("cp.async.cg.shared.global.L2::128B [$target], [$source], 16, $nbytes;", "p p r"))
def cp_async(target: Pointer, source: Pointer, nbytes: Any) -> None:
    """Start to fill 16 aligned bytes: the first `nbytes` from `source`, the rest with zeros."""
    thread = current_thread()
    thread.issue("cp.async", since=80)
    data = source.memory.read_for_copy(thread, source.address, int(nbytes), 16)
    target.memory.require_alignment(target.address, 16)
    access = target.memory.record(thread, target.address, 16, "cp.async")

    def land() -> None:
        target.memory.span(target.address, 16).data[:] = data.ljust(16, b"\0")
        access.complete(thread.agent, thread.time)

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
            land()
