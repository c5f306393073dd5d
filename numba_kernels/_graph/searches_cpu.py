"""The searches on the CPU: by rounds, but by Dijkstra's method where no length is negative."""

from typing import Any

from .._compiler import native
from .._runtime import Call
from .kernels.frontier import COUNT, DONE, ROUND, TAIL, Frontier

_STEP = 2**22  # entries, between two chances to interrupt


def start(frontier: Frontier, source: int) -> None:
    distances, queues, capacity = frontier.distances.numpy(), frontier.queues.numpy(), int(frontier.capacity)
    distances[...], frontier.stamps.numpy()[...], frontier.parents.numpy()[...] = (
        frontier.config.unreached,
        0,
        -1,
    )
    distances[source], queues[0], queues[capacity] = 0, source, source
    frontier.state.numpy()[[ROUND, COUNT, TAIL, DONE]] = 0, 0, 1, 0


def _rounds_loop(counts_hops: bool) -> Any:
    def loop(
        last_round: int, capacity: int, starts: Any, columns: Any, lengths: Any,
        distances: Any, stamps: Any, parents: Any, queues: Any, state: Any, step: int,
    ) -> None:  # fmt: skip
        work = 0
        while state[TAIL] and state[ROUND] < last_round and work < step:
            round, count, tail = state[ROUND] + 1, state[TAIL], 0
            here, there = round % 2 * capacity, (round + 1) % 2 * capacity
            for place in range(here, here + count):
                u = queues[place]
                work += starts[u + 1] - starts[u] + 1
                for entry in range(starts[u], starts[u + 1]):
                    v, offer = columns[entry], distances[u] + (1 if counts_hops else lengths[entry])
                    if offer < distances[v]:
                        distances[v] = offer
                        if not counts_hops:
                            parents[v], is_queued, stamps[v] = entry, stamps[v] == round, round
                            if is_queued:
                                continue
                        queues[there + tail], tail = v, tail + 1
            state[ROUND], state[TAIL], state[DONE] = round, tail, state[DONE] + count

    return loop


def _dijkstra_loop() -> Any:
    def loop(
        last_round: int, capacity: int, starts: Any, columns: Any, lengths: Any,
        distances: Any, places: Any, parents: Any, heap: Any, state: Any, step: int,
    ) -> None:  # fmt: skip
        """`heap` is a binary heap of `state[TAIL]` vertices. `places` has 1 + each one's position."""
        work, size = 0, state[TAIL]
        while size and work < step:
            u, size = heap[0], size - 1
            sinking, place = heap[size], 0
            while 2 * place + 1 < size:
                child = 2 * place + 1
                child += child + 1 < size and distances[heap[child + 1]] < distances[heap[child]]
                if distances[sinking] <= distances[heap[child]]:
                    break
                heap[place], places[heap[child]], place = heap[child], place + 1, child
            heap[place], places[sinking] = sinking, place + 1
            for entry in range(starts[u], starts[u + 1]):
                v, offer = columns[entry], distances[u] + lengths[entry]
                if offer < distances[v]:
                    distances[v], place = offer, places[v] - 1
                    if place < 0:
                        place, size = size, size + 1
                    while place and offer < distances[heap[(place - 1) // 2]]:
                        above = heap[(place - 1) // 2]
                        heap[place], places[above], place = above, place + 1, (place - 1) // 2
                    heap[place], places[v] = v, place + 1
            work, state[DONE] = work + starts[u + 1] - starts[u] + 8, state[DONE] + 1
        state[TAIL] = size

    return loop


def advance(call: Call, frontier: Frontier, last_round: int, launches: int) -> None:
    config, graph = frontier.config, frontier.graph
    own = frontier.distances, frontier.stamps, frontier.parents, frontier.queues, frontier.state
    lengths = graph.columns if config.counts_hops else graph.values
    arrays = [tensor.numpy() for tensor in (graph.starts, graph.columns, lengths, *own)]
    if config.counts_hops or config.has_negatives:
        loop = native(_rounds_loop, (config.counts_hops,), *arrays, _STEP)
    else:
        loop = native(_dijkstra_loop, (), *arrays, _STEP)
    loop(last_round, int(frontier.capacity))
