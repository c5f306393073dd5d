"""From a rehearsal's script to machine code, and a tree of those for all the calls of one kind.

A program works on an array of slots, which starts out with the call's numbers. Its first function checks
one rehearsal's guards. If they pass, it works out the results' shapes and the kernels' parameters, and names
the `Routine` that goes on from there. A guard that fails leads to the function of a later rehearsal.
"""

import ctypes
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._compiler import HostFunction, assemble, ceil_div, declaration_of
from .._dtypes import uint8
from . import driver
from .call import Call, KernelLaunch
from .rehearsal import CONTEXT, FIRST_INPUT, STREAM, Script
from .symbols import NewAddress, Scalar, Symbol, Unpreparable
from .tensor import Tensor
from .tensor_maps import TensorMap

SLOTS = 2**14
MOST_BRANCHES = 256  # of one program, after which calls that fit none run in Python
MOST_MISSES = 4096  # such calls: by then they have cost about as much as rehearsing every branch again
_TWO_ONES = 1 | 1 << 32  # a word of two 32-bit numbers
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Slots:
    """The memory of one call that is under way."""

    def __init__(self) -> None:
        memory = np.zeros(SLOTS + 7, np.int64)
        start = -memory.ctypes.data % 64 // 8  # a tensor map needs that alignment
        self.array = memory[start : start + SLOTS]
        self.address, self.words = self.array.ctypes.data, self.array.data.cast("B").cast("q")


@dataclasses.dataclass(frozen=True)
class _Stored:
    """A number that the program leaves in a slot: a Python int, or a NumPy scalar of `dtype`."""

    slot: int
    dtype: np.dtype | None = None
    base: int | None = None  # the slot of the address that it is to be added to

    def read(self, slots: Slots) -> Any:
        if self.dtype is not None:  # from the low bytes of each part's slot, as the driver reads it
            parts = 1 + (self.dtype.kind == "c")
            words = slots.array[self.slot : self.slot + parts].view(uint8).reshape(parts, 8)
            return np.frombuffer(words[:, : self.dtype.itemsize // parts].tobytes(), self.dtype)[0]
        return slots.words[self.slot] + (0 if self.base is None else slots.words[self.base])


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a step's arguments, with `change` of everything that differs from call to call."""
    if isinstance(value, Symbol | Scalar | NewAddress | _Stored | Call) or value is Call:
        return change(value)
    if type(value) is tuple:
        return tuple([_replaced(item, change) for item in value])
    if isinstance(value, Tensor):
        address, shape, strides = _replaced((value.address, value.shape, value.strides), change)
        return Tensor(address, shape, strides, value.dtype, value.device, None, value.readonly)
    if isinstance(value, TensorMap):
        tensor, rows = _replaced((value.tensor, value.rows), change)
        return type(value)(tensor, rows, value.cols, value.rounds)
    if declaration_of(type(value)):  # a struct
        return type(value)(*(_replaced(getattr(value, name), change) for name in value.__slots__))
    return value


class PythonStep(NamedTuple):
    function: Callable[..., None]
    args: tuple[Any, ...]

    def run(self, call: Any, slots: Slots) -> None:
        self.function(*_replaced(self.args, lambda value: call if value is Call else value.read(slots)))


class Allocation(NamedTuple):
    """A new array. Its shape lies in the slots from `first` on, and after that its strides in elements."""

    first: int
    ndim: int
    dtype: np.dtype


class Routine(NamedTuple):
    """What is left to do when the guards have passed."""

    results: list[Allocation]
    scratch: Allocation | None
    steps: list[Any]  # each a `PythonStep`, or a C function that launches kernels and returns the status
    launches: list[PythonStep]  # for traces


class _Writer:
    """Writes one rehearsal's functions."""

    def __init__(self, inputs: int) -> None:
        self.first, self._top = HostFunction(), FIRST_INPUT + inputs
        self.values: dict[int, Any] = {}  # by formula
        self._stored: dict[Any, int] = {}

    def value(self, number: Any) -> Any:
        """An operand in the first function. Only what is asked for is ever computed."""
        if not isinstance(number, Symbol):
            return number
        waiting = [number]  # a chain of operations may be too long for recursion
        while waiting:
            symbol, is_float = waiting[-1], isinstance(waiting[-1].value, float)
            missing = [x for x in symbol.operands if isinstance(x, Symbol) and x.formula not in self.values]
            if symbol.formula in self.values:
                waiting.pop()
            elif symbol.operation == "input":
                self.values[symbol.formula] = self.first.load(FIRST_INPUT + symbol.operands[0], is_float)
            elif missing:
                waiting += missing
            else:
                operands = [self.values[x.formula] if isinstance(x, Symbol) else x for x in symbol.operands]
                self.values[symbol.formula] = self.first.compute(symbol.operation, is_float, *operands)
        return self.values[number.formula]

    def reserve(self, count: int, multiple: int = 1) -> int:
        first = ceil_div(self._top, multiple) * multiple
        self._top = first + count
        if self._top >= SLOTS:
            raise Unpreparable("the call has too many parameters")
        return first

    def array(self, function: HostFunction, operands: Any) -> int:
        first = self.reserve(len(operands))
        for slot, operand in enumerate(operands, first):
            function.store(slot, self.value(operand))
        return first

    def slot(self, number: Any) -> int:
        key = (number.formula,) if isinstance(number, Symbol) else number
        if key not in self._stored:
            self._stored[key] = self.array(self.first, [number])
        return self._stored[key]

    def stored(self, value: Any) -> Any:
        if isinstance(value, Call):
            return Call
        if isinstance(value, NewAddress):
            return _Stored(self.slot(value.offset), base=value.slot)
        if isinstance(value, Symbol):
            assert isinstance(value.value, int)
            return _Stored(self.slot(value))
        return _Stored(self.array(self.first, value.words()), value.dtype)

    def python_step(self, function: Callable[..., None], args: tuple[Any, ...]) -> PythonStep:
        return PythonStep(function, _replaced(args, self.stored))

    def _address(self, function: HostFunction, address: Any) -> Any:
        if isinstance(address, NewAddress):
            return function.compute(
                "add", False, function.load(address.slot), function.load(self.slot(address.offset))
            )
        return function.load(self.slot(address))

    def _parameter(self, function: HostFunction, value: Any, c_type: Any) -> int:
        """The slot at which the driver is to read it."""
        if isinstance(value, TensorMap):
            kind, address, shape, strides, box, modes = value.description()
            lists = shape, strides, (box[0] + (box[1] << 32), _TWO_ONES), (_TWO_ONES, _TWO_ONES)
            pointers = [function.address(self.array(self.first, each)) for each in lists]
            encoded, address = self.reserve(16, 8), self._address(function, address)
            encode = driver.address_of("cuTensorMapEncodeTiled")
            function.call(encode, function.address(encoded), kind, 4, address, *pointers, *modes)
            return encoded
        if isinstance(value, Tensor) and isinstance(value.address, NewAddress):
            return self.array(function, [self._address(function, value.address)])
        if isinstance(value, Tensor):
            return self.slot(value.address)
        if isinstance(value, Scalar):
            return self.slot(*value.words())
        return self.slot(ctypes.c_int64.from_buffer_copy(bytes(c_type(value)).ljust(8, b"\0")).value)

    def launch(self, function: HostFunction, launch: KernelLaunch) -> None:
        """`cuLaunchKernelEx`, with its `CUlaunchConfig` laid out word by word."""
        places = [
            self._parameter(function, *pair) for pair in zip(launch.values, launch.c_types, strict=True)
        ]
        table = self.array(function, list(map(function.address, places)))
        attributes: tuple[Any, int] = 0, 0
        if launch.overlaps:
            attribute = self.array(self.first, [_PROGRAMMATIC_STREAM_SERIALIZATION, 1, *[0] * 7])
            attributes = function.address(attribute), 1
        grid = function.load(self.slot(launch.blocks + (1 << 32)))
        sizes = grid, 1 | launch.threads << 32, _TWO_ONES, int(launch.shared_bytes)
        configuration = self.array(function, [*sizes, function.load(STREAM), *attributes])
        arguments = function.address(configuration), int(launch.function), function.address(table), 0
        function.call(driver.address_of("cuLaunchKernelEx"), *arguments)


def _trace(launch: KernelLaunch, blocks: int) -> None:
    launch._replace(blocks=blocks).trace()


def _write_routine(writer: _Writer, script: Script) -> Routine:
    """Its native steps are still `HostFunction`s."""
    results = [
        Allocation(writer.array(writer.first, (*result.shape, *result.steps)), result.ndim, result.dtype)
        for result in script.results
    ]
    scratch = None
    if script.scratch_bytes is not None:
        scratch = Allocation(writer.array(writer.first, (script.scratch_bytes, 1)), 1, uint8)
    steps: list[Any] = []
    launches = []
    for step in script.steps:
        if not isinstance(step, KernelLaunch):
            steps.append(writer.python_step(*step))
            continue
        if not (steps and isinstance(steps[-1], HostFunction)):
            steps.append(HostFunction())
        writer.launch(steps[-1], step)
        launches.append(writer.python_step(_trace, (step._replace(blocks=0, values=[]), step.blocks)))
    return Routine(results, scratch, steps, launches)


class _Link(NamedTuple):
    """Where a guard leads if it fails: `table[position]`."""

    table: np.ndarray
    position: int
    passed: np.ndarray  # the formula and value of each guard on the way there, and last of this one


class Program:
    """`start(slots.address)` gives a key of `endings`, or else the link of a guard that leads nowhere."""

    def __init__(self) -> None:
        self.start: Callable[[int], int] = lambda address: -2
        self.endings: dict[int, Any] = {}
        self._branches: list[tuple[np.ndarray, np.ndarray, Any]] = []  # its links, its guards and its code
        self._lock, self._misses = threading.Lock(), 0

    def _link(self, address: int) -> _Link | None:
        for table, guards, _ in self._branches:
            if 0 <= (position := (address - table.ctypes.data) // 8) < len(table):
                return _Link(table, position, guards[: len(guards) - len(table) + position + 1])
        return None

    def can_grow(self, at: int) -> bool:
        if len(self._branches) >= MOST_BRANCHES:
            self._misses += 1
            return False
        return not self._branches or self._link(at) is not None

    @property
    def is_outgrown(self) -> bool:
        return self._misses >= MOST_MISSES

    def grow(self, at: int, script: Script, inputs: int, finish: Callable[[Routine], Any] | None) -> None:
        """Add the branch for a call for which `start` gave `at`. Its ending is `finish(routine)`, or None."""
        with self._lock:
            link = self._link(at)
            if link.table[link.position] if link else self._branches:  # another thread was quicker
                return
            writer, passed = _Writer(inputs), link.passed.tolist() if link else []
            if passed:  # the failed guard hands on the value that it found
                writer.values[passed.pop()[0]] = writer.first.argument
            known = set(map(tuple, passed))
            guards = [each for each in script.tape.guards if (each.formula, each.value) not in known]
            table, count = np.zeros(len(guards), np.int64), len(script.tape.guards)
            for position, guard in enumerate(guards):
                writer.first.require(writer.value(guard), guard.value, table.ctypes.data + 8 * position)
            routine = _write_routine(writer, script) if finish else Routine([], None, [], [])
            assert len(script.tape.guards) == count
            if script.call and script.call.backend == "cuda":  # Python would take a microsecond to ask
                writer.first.store(CONTEXT, 0)
                writer.first.call(
                    driver.address_of("cuCtxGetCurrent"), writer.first.address(CONTEXT), may_fail=True
                )
            writer.first.finish(number := len(self._branches))
            native = [step for step in routine.steps if isinstance(step, HostFunction)]
            for function in native:
                function.finish(0)
            address, (first, *others) = assemble(writer.first, native)
            steps = [others.pop(0) if isinstance(step, HostFunction) else step for step in routine.steps]
            self.endings[number] = finish and finish(routine._replace(steps=steps))
            facts = np.array([*passed, *((each.formula, each.value) for each in guards)], np.int64)
            self._branches.append((table, facts, first))
            if link:
                link.table[link.position] = address
            else:
                self.start = first
