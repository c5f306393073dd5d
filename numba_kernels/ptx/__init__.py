"""One function for each PTX instruction: the decorator gives its text, the body its meaning in Python.

The simulator runs the bodies, and tests hold them to the hardware. Not part of the public interface.
"""

from .._compiler import RegisterArray, make_array, register_array
from .barriers import (
    cluster_rank,
    launch_dependents,
    mbarrier_arrive,
    mbarrier_arrive_at,
    mbarrier_expect,
    mbarrier_init,
    mbarrier_wait,
    named_arrive,
    named_wait,
    publish_mbarriers,
    wait_for_prerequisites,
)
from .copies import commit_copies, copy_async, wait_copies
from .maths import count_bits, exp2, lowest_set_bit, pack, round_tf32
from .matrix import load_matrices, mma_sync, store_matrices
from .memory import (
    Pointer,
    atomic_add,
    fetch_add,
    fetch_or,
    load_vector,
    low_address,
    prefetch,
    shared_memory,
    store_vector,
    store_vector_if,
)
from .tensor_copies import (
    commit_stores,
    fence_async,
    load_box,
    load_bytes,
    multicast_box,
    prefetch_map,
    store_box,
    wait_stores,
)
from .threads import (
    SimulationError,
    ballot,
    barrier,
    barrier_any,
    block_count,
    block_id,
    block_size,
    capability,
    current_thread,
    expect_below,
    shuffle,
    shuffle_xor,
    thread_id,
    thread_index,
    warp_barrier,
)
from .warpgroups import (
    claim_registers,
    descriptor_low,
    elect,
    join_halves,
    release_registers,
    tie,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_from_registers,
    wgmma_wait,
)

__all__: list[str] = []
