"""Checking and timing one row."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

_MIN_ROUNDS, _MAX_ROUNDS = 5, 50
_HOPELESS = 1.5  # times the fastest peer's time
_HEAD_START = 3_000_000  # GPU cycles


class WrongResult(Exception):
    """Ours or a peer's. Its row is not timed."""


@dataclass
class Case:
    """`check` raises if a result is wrong. `work` is per call, in the numerator of `unit`."""

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    check: Callable[[Any], None]
    work: float = 0
    unit: str = "TFLOP/s"
    note: str = ""
    group: str = ""  # rows of one group get a geometric mean
    own_rounds: int = 0  # if any, the functions time themselves, and return (result, seconds)
    slow_peers: dict[str, Callable[[], Any]] = field(default_factory=dict)  # run once, on the host's clock
    check_peer: Callable[[Any], None] | None = None  # in place of `check`, and after it has seen ours
    drops_slow_peers: bool = False  # a hopeless peer is timed only twice
    floors: tuple[float, ...] = ()  # what the group's mean, and then its worst row, should reach


Suite = Iterator[tuple[str, Callable[[], Case]]]


@dataclass
class Row:
    suite: str
    name: str
    group: str
    note: str
    unit: str
    work: float
    seconds: float
    peer_seconds: dict[str, float] = field(default_factory=dict)
    floors: tuple[float, ...] = ()

    @property
    def peer(self) -> str | None:
        return min(self.peer_seconds, key=self.peer_seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.peer_seconds[self.peer] / self.seconds if self.peer else None


def require(is_right: Any) -> None:
    if not is_right:
        raise AssertionError("wrong result")


def require_close(result: Any, expected: Any, tolerance: float) -> None:
    """Every element within `tolerance` of its own size plus the typical size. NaN fails."""
    typical = (abs(expected) ** 2).mean() ** 0.5
    if (
        result.shape != expected.shape
        or not (abs(result - expected) <= tolerance * (abs(expected) + typical)).all()
    ):
        raise AssertionError(f"wrong result: the largest error is {abs(result - expected).max()}")


@cache
def _larger_than_l2() -> Any:
    import torch

    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def on_gpu(function: Callable[[], Any], head_start: int = _HEAD_START) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues the call, so that the events time the GPU's work alone.
    torch.cuda._sleep(head_start)
    _larger_than_l2().zero_()
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _on_host(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(suite: str, name: str, case: Case, has_gpu: bool, duration: float) -> Row:
    """Check every contestant, then time them in turns for about `duration` seconds and take the medians."""
    functions = {"numba_kernels": case.ours, **case.peers}
    times: dict[str, list[float]] = {who: [] for who in functions | case.slow_peers}
    for who, function in (functions | case.slow_peers).items():
        start, result = time.perf_counter(), function()
        if who in case.slow_peers:
            times[who].append(time.perf_counter() - start)
        elif case.own_rounds:
            result, seconds = result
            times[who].append(seconds)
        try:
            (case.check if who == "numba_kernels" else case.check_peer or case.check)(result)
        except AssertionError as error:
            raise WrongResult(f"{suite}, {name}: {who}: {error}") from None
    for _ in range(case.own_rounds - 1):
        for who, function in functions.items():
            times[who].append(function()[1])
    deadline = time.perf_counter() + duration
    for rounds in range(0 if case.own_rounds else _MAX_ROUNDS):
        if rounds >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        if rounds == 2 and case.drops_slow_peers:
            limit = _HOPELESS * min(min(times[who]) for who in case.peers)
            functions = {who: f for who, f in functions.items() if f is case.ours or min(times[who]) < limit}
        for who, function in functions.items():
            times[who].append((on_gpu if has_gpu else _on_host)(function))
    medians = {who: statistics.median(samples) for who, samples in times.items()}
    ours = medians.pop("numba_kernels")
    return Row(suite, name, case.group, case.note, case.unit, case.work, ours, medians, case.floors)
