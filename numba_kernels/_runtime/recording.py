"""The launches of one call, kept so that the next call like it needs no planning.

Working out a plan and its hundred kernel parameters takes far longer than a small kernel runs. A replay
only puts in the new addresses.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import driver, tracing
from .tensor import Tensor
from .tensor_maps import TensorMap, move_map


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

    def configuration(self) -> Any:
        return driver.configuration(self.blocks, self.threads, self.shared_bytes, self.overlaps)

    def run(self, stream: int) -> None:
        values = tuple(
            v.address if isinstance(v, Tensor) else v.encoded() if isinstance(v, TensorMap) else v
            for v in self.values
        )
        configuration = self.configuration()
        configuration.hStream = stream
        driver.launch(configuration, self.function, (values, self.c_types))
        self.trace()

    def trace(self) -> None:
        sizes = (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes
        tracing.record(self.code.function.__name__, "cuda", *sizes, self.code)


class _Parameters:
    """A launch laid out in memory as the driver reads it: a table of pointers, one to each parameter."""

    def __init__(self, launch: KernelLaunch, addresses: list[int]) -> None:
        self.launch, self.configuration, self.stream = launch, launch.configuration(), 0
        words, self._table = ((ctypes.c_uint64 * len(launch.values))() for _ in range(2))
        self.words, self.table = memoryview(words).cast("B").cast("Q"), ctypes.addressof(self._table)
        self.pointers: list[tuple[int, int, int]] = []  # a word, an origin's number, and an offset from it
        self.maps: list[list[Any]] = []  # likewise for a tensor map, with the address that it now has
        for i, (value, c_type) in enumerate(zip(launch.values, launch.c_types, strict=True)):
            self._table[i] = ctypes.addressof(words) + 8 * i
            if isinstance(value, Tensor):
                self.pointers.append((i, *_place(value)))
            elif isinstance(value, TensorMap):
                number, offset = _place(value.tensor)
                encoded = value.encoded_anew(address := addresses[number] + offset)
                self.maps.append([encoded, number, offset, address])
                self._table[i] = encoded.getPtr()
            else:
                c_type.from_buffer(words, 8 * i).value = value

    def run(self, stream: int, addresses: list[int]) -> None:
        words = self.words
        for i, number, offset in self.pointers:
            words[i] = addresses[number] + offset
        for entry in self.maps:
            if (address := addresses[entry[1]] + entry[2]) != entry[3]:
                move_map(entry[0], address)
                entry[3] = address
        if stream != self.stream:
            self.configuration.hStream = self.stream = stream
        driver.launch(self.configuration, self.launch.function, self.table)
        if tracing.open_traces.get():
            self.launch.trace()


def _place(tensor: Tensor) -> tuple[int, int]:
    return tensor.owner.number, tensor.address - tensor.owner.address


class Recording:
    def __init__(self, gpu: driver.Device) -> None:
        self.gpu, self._origins = gpu, 0
        # Each takes the stream, the addresses of the origins so far, and the scratch memory that is held.
        self._steps: list[Callable[[int, list[int], list[int]], None]] = []

    def origin(self, address: int) -> _Origin:
        """The owner for the next operand, or for the next piece of scratch memory."""
        self._origins += 1
        return _Origin(self._origins - 1, address)

    def note_allocation(self, nbytes: int) -> None:
        gpu = self.gpu

        def step(stream: int, addresses: list[int], held: list[int]) -> None:
            held.append(gpu.allocate(nbytes, stream))
            addresses.append(held[-1])

        self._steps.append(step)

    def note_release(self) -> None:
        gpu = self.gpu
        self._steps.append(lambda stream, addresses, held: gpu.free(held.pop(), stream))

    def note_launch(self, launch: KernelLaunch) -> None:
        idle: list[_Parameters] = []  # a thread takes one for itself, since the driver runs without the GIL

        def step(stream: int, addresses: list[int], held: list[int]) -> None:
            try:
                parameters = idle.pop()
            except IndexError:
                parameters = _Parameters(launch, addresses)
            parameters.run(stream, addresses)
            idle.append(parameters)

        self._steps.append(step)

    def replay(self, stream: int, addresses: list[int]) -> None:
        """The GPU's context must be current."""
        held: list[int] = []
        try:
            for step in self._steps:
                step(stream, addresses, held)
        finally:
            for address in held:
                self.gpu.free(address, stream)
