"""Barriers for part of a block, and those in shared memory (`mbarrier`), which reach across a cluster."""

from typing import Any

import numpy as np

from .._compiler import Asm, instruction
from .memory import Pointer
from .threads import current_thread


@instruction(Asm("mov.u32 $result, %cluster_ctarank;", "", "r", pure=True))
def cluster_rank() -> Any:
    """This block's number within its cluster."""
    return np.int32(current_thread().block.rank)


@instruction(
    Asm(
        "fence.mbarrier_init.release.cluster; "
        "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
    )
)
def mbarrier_init_cluster_sync() -> None:
    """Wait for the whole cluster, which may then use the mbarriers that were initialised before."""
    thread = current_thread()
    thread.issue("barrier.cluster", since=90)
    thread.block.cluster.barrier.wait(thread)


@instruction(Asm("griddepcontrol.launch_dependents;"))
def griddepcontrol_launch_dependents() -> None:
    """Let the next kernel start, if it was launched to overlap with this one."""
    current_thread().issue("griddepcontrol", since=90)


@instruction(Asm("griddepcontrol.wait;"))
def griddepcontrol_wait() -> None:
    """Wait until the kernel before has finished. On the simulator it always has."""
    current_thread().issue("griddepcontrol", since=90)


@instruction(Asm("bar.sync $name, $threads;", "r n"))
def bar_sync(name: Any, threads: Any) -> None:
    """Wait until `threads` threads have come to barrier `name`, 1 to 15."""
    thread = current_thread()
    thread.issue("bar.sync")
    thread.block.barrier(int(name), int(threads)).wait(thread)


@instruction(Asm("bar.arrive $name, $threads;", "r n"))
def bar_arrive(name: Any, threads: Any) -> None:
    """Count as one of them, and go on."""
    thread = current_thread()
    thread.issue("bar.arrive")
    thread.block.barrier(int(name), int(threads)).arrive(thread)


def _barrier_at(mnemonic: str, barrier: Pointer, rank: Any = None) -> tuple[Any, Any]:
    thread = current_thread()
    thread.issue(mnemonic, since=90)
    block = thread.block if rank is None else thread.block.cluster.blocks[rank]
    return thread, block.memory_barrier(thread, barrier.address)


@instruction(Asm("mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", "p r"))
def mbarrier_init(barrier: Pointer, arrivals: Any) -> None:
    """Each phase of this barrier will take so many arrivals. Phases count from 0."""
    thread = current_thread()
    thread.issue("mbarrier.init", since=90)
    barrier.memory.require_alignment(barrier.address, 8)
    access = barrier.memory.record(thread, barrier.address, 8, "st")
    thread.block.make_memory_barrier(barrier.address, int(arrivals), access)


@instruction(Asm("mbarrier.arrive.shared::cta.b64 _, [$barrier];", "p"))
def mbarrier_arrive(barrier: Pointer) -> None:
    """Count as one of the arrivals of the barrier's current phase."""
    thread, found = _barrier_at("mbarrier.arrive", barrier)
    found.arrive(thread)


@instruction(
    Asm(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, $barrier, $rank; "
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }",
        "p r",
    )
)
def mbarrier_arrive_cluster(barrier: Pointer, rank: Any) -> None:
    """Arrive on the barrier at the same place in block `rank` of the cluster."""
    thread, found = _barrier_at("mbarrier.arrive", barrier, rank)
    found.arrive(thread)


@instruction(Asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $nbytes;", "p r"))
def mbarrier_arrive_expect_tx(barrier: Pointer, nbytes: Any) -> None:
    """Arrive, and keep the phase open until tensor loads have also delivered `nbytes`."""
    thread, found = _barrier_at("mbarrier.arrive", barrier)
    found.arrive(thread, int(nbytes))


@instruction(
    Asm(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity; "
        "@!done bra AGAIN; }",
        "p r",
    )
)
def mbarrier_wait(barrier: Pointer, parity: Any) -> None:
    """Wait while the current phase has this parity. So with parity 1, a new barrier lets a thread pass."""
    thread, found = _barrier_at("mbarrier.try_wait", barrier)
    found.wait(thread, int(parity))
