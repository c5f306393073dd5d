"""The launches of one call, kept so that the next call like it needs no planning.

Working out a plan and its hundred kernel parameters takes far longer than a small kernel runs. A replay
only puts in the new addresses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import driver, tracing
from .tensor import Tensor
from .tensor_maps import TensorMap


class _Origin(NamedTuple):
    """Stands as the owner of a tensor and of all its views while they are recorded."""

    number: int
    address: int


@dataclass(frozen=True)
class KernelLaunch:
    code: tracing.Code
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    overlaps: bool
    values: list[Any]  # numbers, tensors and tensor maps
    c_types: tuple[Any, ...]

    def places(self) -> list[tuple[int, Tensor, Callable[[int], Any]]]:
        """Each parameter that depends on where a tensor lies: its position, the tensor, and how it does."""
        return [
            (i, value, int) if isinstance(value, Tensor) else (i, value.tensor, value.encoded_at)
            for i, value in enumerate(self.values)
            if isinstance(value, Tensor | TensorMap)
        ]

    def run(self, stream: int, filled: list[tuple[int, Any]]) -> None:
        values = self.values.copy()
        for position, value in filled:
            values[position] = value
        parameters = tuple(values), self.c_types
        launch = driver.launch_overlapping if self.overlaps else driver.launch
        launch(self.function, self.blocks, self.threads, self.shared_bytes, stream, parameters)
        sizes = (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes
        tracing.record(self.code.function.__name__, "cuda", *sizes, self.code)


class Recording:
    def __init__(self) -> None:
        self._origins = 0
        self._steps: list[Callable[[Any, list[int]], None]] = []

    def origin(self, address: int) -> _Origin:
        """The owner for the next operand, or for the next piece of scratch memory."""
        self._origins += 1
        return _Origin(self._origins - 1, address)

    def note_allocation(self, nbytes: int) -> None:
        self._steps.append(lambda call, addresses: addresses.append(call.take_scratch(nbytes)))

    def note_release(self) -> None:
        self._steps.append(lambda call, addresses: call.release_scratch())

    def note_launch(self, launch: KernelLaunch) -> None:
        places = [(i, t.owner.number, t.address - t.owner.address, form) for i, t, form in launch.places()]

        def step(call: Any, addresses: list[int]) -> None:
            launch.run(
                call.stream, [(i, form(addresses[number] + offset)) for i, number, offset, form in places]
            )

        self._steps.append(step)

    def replay(self, call: Any, addresses: list[int]) -> None:
        for step in self._steps:
            step(call, addresses)
