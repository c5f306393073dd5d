"""How a thread talks to the other lanes of its warp, and what it knows about itself."""

from typing import Any

import numpy as np
from greenlet import getcurrent

from .._compiler import Asm, declared, instruction


class SimulationError(RuntimeError):
    """A kernel did something on the simulator that is undefined on a GPU."""


def current_thread() -> Any:
    """The simulated thread that is running. `_simulator.threads.Thread` says what it offers."""
    try:
        return getcurrent().thread
    except AttributeError:
        message = "this function works only inside a kernel, on the GPU or under nk.simulate"
        raise RuntimeError(message) from None


@declared("compute_capability")
def capability() -> int:
    """75 for sm_75, and so on. A constant in compiled code."""
    return int(current_thread().block.arch)


@instruction(Asm("", "- - -", pure=True))
def expect_below(name: str, value: Any, limit: Any) -> None:
    """No instruction: a check that only the simulator makes."""
    if not 0 <= value < limit:
        raise SimulationError(f"access out of bounds: {name} is {value}; expected 0 to {limit - 1}")


@instruction(Asm("", "-", pure=True))
def latest_read_counts(counts: Any) -> None:
    """No instruction. A read of global memory whose value is thrown away is in no race."""
    if not counts:
        thread = current_thread()
        thread.log.forget_latest(thread)


def _shuffle_text(mode: str) -> Any:
    def describe(value: Any, other: Any) -> Asm:
        if not (letter := {"int32": "r", "int64": "l", "float32": "f", "float64": "d"}.get(str(value))):
            raise TypeError(f"the value is {value}; expected an int32, an int64, a float32 or a float64")
        step = f"shfl.sync.{mode}.b32 %s, %s, $other, 31, 0xffffffff;"
        if letter in "rf":
            return Asm(step % ("$result", "$value"), f"{letter} r", letter)
        halves = f"mov.b64 {{lo, hi}}, $value; {step % ('lo', 'lo')} {step % ('hi', 'hi')}"
        return Asm(f"{{ .reg .b32 lo, hi; {halves} mov.b64 $result, {{lo, hi}}; }}", f"{letter} r", letter)

    return describe


def exchange(lanes: dict[int, Any]) -> dict[int, Any]:
    return {lane: lanes.get(source, (value,))[0] for lane, (value, source) in lanes.items()}


@instruction(_shuffle_text("idx"))
def shuffle(value: Any, other: Any) -> Any:
    """Lane `other`'s value."""
    return current_thread().together("shfl.sync", exchange, (value, int(other) % 32))


@instruction(_shuffle_text("bfly"))
def shuffle_xor(value: Any, other: Any) -> Any:
    """The value of the lane whose number is ours XOR `other`."""
    thread = current_thread()
    return thread.together("shfl.sync", exchange, (value, thread.lane ^ int(other)))


def count_votes(lanes: dict[int, Any]) -> dict[int, Any]:
    return dict.fromkeys(
        lanes, np.uint32(sum(1 << lane for lane, vote in lanes.items() if vote)).view(np.int32)
    )


@instruction(
    Asm("{ .reg .pred p; setp.ne.b32 p, $vote, 0; vote.sync.ballot.b32 $result, p, 0xffffffff; }", "r", "r")
)
def ballot(vote: Any) -> Any:
    """An int32 with bit i set where lane i votes true."""
    return current_thread().together("vote.sync", count_votes, vote)


def _matches(lanes: dict[int, Any]) -> dict[int, Any]:
    peers: dict[Any, int] = {}
    for lane, value in lanes.items():
        peers[value] = peers.get(value, 0) | 1 << lane
    return {lane: np.uint32(peers[value]).view(np.int32) for lane, value in lanes.items()}


@instruction(Asm("match.any.sync.b32 $result, $value, 0xffffffff;", "r", "r"))
def match_any(value: Any) -> Any:
    """An int32 with bit i set where lane i has the same int32 as this one."""
    return current_thread().together("match.sync", _matches, int(value))
