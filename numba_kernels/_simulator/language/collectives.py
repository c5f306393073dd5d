"""What the threads of a warp, a block or the grid do together."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ptx.threads import count_votes, current_thread, exchange
from ..sites import site_of
from ..threads import FULL_MASK
from .samples import giving


def _together(mnemonic: str, meaning: Any, argument: Any, mask: Any) -> Any:
    return current_thread().together(mnemonic, meaning, argument, int(mask) & FULL_MASK)


def _shuffle(source_of: Callable[[int, int], int]) -> Callable[..., Any]:
    @giving(lambda mask, value, other: value)
    def shuffle(mask: Any, value: Any, other: Any) -> Any:
        source = source_of(current_thread().lane, int(other) % 32)
        return _together("shfl.sync", exchange, (value, source), mask)

    return shuffle


def _vote(decide: Callable[[list[bool]], bool]) -> Callable[..., Any]:
    def meaning(lanes: dict[int, Any]) -> dict[int, Any]:
        return dict.fromkeys(lanes, np.bool_(decide(list(lanes.values()))))

    return giving(lambda *_: np.True_)(lambda mask, vote: _together("vote.sync", meaning, bool(vote), mask))


def _match_any(lanes: dict[int, bytes]) -> dict[int, Any]:
    return {
        lane: count_votes({other: theirs == bits for other, theirs in lanes.items()})[lane]
        for lane, bits in lanes.items()
    }


def _match_all(lanes: dict[int, bytes]) -> dict[int, Any]:
    agree = len(set(lanes.values())) == 1
    return {lane: (mask, np.bool_(agree)) for lane, mask in count_votes(dict.fromkeys(lanes, agree)).items()}


def _match(meaning: Any, sample: Any) -> Callable[..., Any]:
    """Values are compared by their bits."""
    return giving(lambda *_: sample)(
        lambda mask, value: _together("match.sync", meaning, np.asarray(value).tobytes(), mask)
    )


@giving(lambda: np.uint32(1))
def _active_mask() -> Any:
    thread = current_thread()
    return np.uint32(thread.launch.converge(thread, site_of(sys._getframe(1))))


def _voting_barrier(combine: Callable[[list[bool]], Any]) -> Callable[[Any], Any]:
    @giving(lambda vote: np.int32(1))
    def barrier(vote: Any) -> Any:
        block = (thread := current_thread()).block
        votes = block.votes = block.votes if len(block.votes) < len(block.threads) else []
        votes.append(int(vote) & FULL_MASK != 0)
        thread.barrier()
        return np.int32(combine(votes))

    return barrier


def _fence(in_block: bool) -> Callable[[], None]:
    def fence() -> None:
        thread = current_thread()
        thread.issue("membar")
        thread.fence(in_block)

    return fence


class GridGroup:
    """What `cuda.cg.this_grid()` gives."""

    def sync(self) -> Any:
        thread = current_thread()
        thread.launch.grid_barrier(thread)
        return np.int32(0)


COLLECTIVES = {
    "syncthreads": lambda: current_thread().barrier(),
    "syncthreads_or": _voting_barrier(any),
    "syncthreads_and": _voting_barrier(all),
    "syncthreads_count": _voting_barrier(sum),
    "syncwarp": lambda mask=FULL_MASK: current_thread().warp_barrier(int(mask) & FULL_MASK),
    "threadfence": _fence(False),
    "threadfence_system": _fence(False),
    "threadfence_block": _fence(True),
    "nanosleep": lambda nanoseconds: current_thread().give_way(),
    "shfl_sync": _shuffle(lambda lane, other: other),
    "shfl_xor_sync": _shuffle(operator.xor),
    "shfl_up_sync": _shuffle(operator.sub),
    "shfl_down_sync": _shuffle(operator.add),
    "ballot_sync": giving(lambda *_: np.int32(1))(
        lambda mask, vote: _together("vote.sync", count_votes, vote, mask)
    ),
    "any_sync": _vote(any),
    "all_sync": _vote(all),
    "eq_sync": _vote(lambda votes: len(set(votes)) == 1),
    "match_any_sync": _match(_match_any, np.int32(1)),
    "match_all_sync": _match(_match_all, (np.int32(1), np.True_)),
    "activemask": _active_mask,
    "lanemask_lt": giving(lambda: np.uint32(1))(lambda: np.uint32((1 << current_thread().lane) - 1)),
}
