"""How long GPU memory lives: our own allocations, and other people's arrays that a stream still uses."""

import threading
import time
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from . import driver

_POLL_SECONDS = 0.05
_kept_for_graphs: list[Any] = []  # a graph may be replayed at any time


class Buffer:
    """Memory that outlives a call. Calls that use it keep it alive until they have run, unless it is lent.

    What is lent may still be in use on any stream when it is dropped. Waiting for them all would spoil a
    graph that is being captured, so the release of a small one is put off until our next allocation.
    """

    def __init__(self, gpu: driver.Device, nbytes: int, stream: int) -> None:
        if driver.is_capturing(stream):
            # Memory that a graph allocates and does not free would stop that graph's second launch.
            with driver.beside_captures():
                self.address = gpu.take(nbytes, gpu.idle_stream)
                driver.synchronize(gpu.idle_stream)
            _kept_for_graphs.append(self)
        else:
            self.address = gpu.allocate(nbytes, stream)
        self.gpu, self.nbytes, self.is_lent = gpu, nbytes, False
        self.stream_owner: Any = None  # the stream that a lent array names must live as long

    def __del__(self) -> None:
        # Modules are cleared at exit.
        if not hasattr(self, "gpu") or driver is None or driver.cu is None or driver.is_forked():
            return
        with self.gpu, driver.beside_captures():
            if not self.is_lent:
                self.gpu.free(self.address, self.gpu.idle_stream)
                return
            self.gpu.returned.append(self.address)
            if self.nbytes > driver.POOL_KEEPS * self.gpu.memory_bytes:
                self.gpu.free_returned()


class _InUse:
    """Memory that one GPU's streams may still be using.

    It is let go when its work has run. That is looked for when an array is dropped, and also by a timer.
    """

    def __init__(self, gpu: driver.Device) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._queues: dict[int, deque[tuple[Any, ...]]] = defaultdict(deque)
        self._has_timer = False

    def add(self, memory: list[Any], arrays: list[Any], stream: int) -> None:
        watchers = []
        for array in arrays:
            with suppress(TypeError):  # it has no weak references
                watchers.append(weakref.ref(array, self._let_go))
        with self._lock:
            self._queues[stream].append((driver.mark(stream), memory, watchers))
            needs_timer, self._has_timer = not self._has_timer, True
        if needs_timer:
            threading.Thread(target=self._poll, name="numba_kernels memory", daemon=True).start()

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._let_go()
            with self._lock:
                if not self._queues:
                    self._has_timer = False
                    return

    def _let_go(self, _: Any = None) -> None:
        # The collector may call this in a thread that holds the lock already.
        if driver.is_forked() or not self._lock.acquire(blocking=False):
            return
        with self._gpu, driver.beside_captures():
            try:
                done = []
                for stream, queue in list(self._queues.items()):
                    while queue and driver.has_happened(queue[0][0]):
                        done.append(queue.popleft())
                    if not queue:
                        del self._queues[stream]
            finally:
                self._lock.release()
            done.clear()  # outside the lock, since this runs other libraries' destructors


_in_use: dict[int, _InUse] = {}


def keep_until_done(gpu: driver.Device, memory: list[Any], arrays: list[Any], stream: int) -> None:
    """Hold `memory`, which belongs to `arrays`, until the work now on `stream` has run."""
    if driver.is_capturing(stream):
        _kept_for_graphs.append(memory)
    else:
        (_in_use.get(gpu.ordinal) or _in_use.setdefault(gpu.ordinal, _InUse(gpu))).add(memory, arrays, stream)
