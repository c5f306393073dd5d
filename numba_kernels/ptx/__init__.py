"""One function for each PTX instruction: the decorator gives its text, the body its meaning in Python.

The simulator runs the bodies, and tests hold them to the hardware. Not part of the public interface.
"""

from .copies import commit_copies, copy_async, wait_copies
from .maths import exp2, lowest_set_bit, multiply, pack, round_tf32
from .matrix import load_matrices, mma_sync
from .memory import Pointer, atomic_add, load_vector, shared_memory, store_vector, store_vector_if
from .registers import RegisterArray, make_array, register_array
from .threads import (
    SimulationError,
    ballot,
    barrier,
    capability,
    current_thread,
    shuffle,
    shuffle_xor,
    thread_id,
    thread_index,
    warp_barrier,
)

__all__: list[str] = []
