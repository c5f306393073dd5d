"""Prepared calls: the checks, the choice of kernels and the launches, compiled once for each kind of call.

An operation's host code is ordinary Python, and takes half a millisecond. The first call of a kind rehearses
it on symbols (`symbols`, `rehearsal`), and that becomes machine code (`programs`). Later calls only read
their arguments' numbers (`arguments`), run that code and allocate. On the simulator they do the same.
"""

import os
import struct
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, ParamSpec

from .._compiler import UserFunctionError, freeze
from . import driver
from .arguments import read, stand_ins, view_of
from .call import Call
from .programs import Allocation, Program, PythonStep, Routine, Slots
from .rehearsal import FIRST_INPUT, FIRST_RESULT, SCRATCH, STREAM, Returned, Script, rehearsing
from .settings import chosen, default_backend
from .symbols import Unpreparable
from .tracing import open_traces

_P = ParamSpec("_P")
_MOST_KINDS = 1024
# Whatever goes wrong with the arguments, the function itself says it best.
_REFUSALS = Unpreparable, TypeError, ValueError, OverflowError, RuntimeError, struct.error
_NOT_RUN = object()

programs: dict[tuple[Any, ...], tuple[Program, Callable[..., None]]] = {}
_idle_slots: list[Slots] = []
if hasattr(os, "register_at_fork"):  # so that a child rehearses anew, and meets a clear error
    os.register_at_fork(after_in_child=programs.clear)


def _unpacker(first: int, count: int) -> Callable[[Any], tuple[int, ...]]:
    return struct.Struct(f"{8 * first}x{count}q").unpack_from


class _Ending:
    """Allocates for a routine, runs it, and gives what the function would have returned."""

    def __init__(self, routine: Routine, script: Script, returned: Any, arrays: list[Any]) -> None:
        self._routine, self._returned, call = routine, returned, script.call
        self._gpu, self._operands = call.gpu, [tensor.owner for tensor in call.operands]
        self._ours = [n for n, array in enumerate(arrays) if type(array) is tuple and array[0] is array[1]]
        theirs = [array for n, array in enumerate(arrays) if n not in self._ours]
        # Arrays of one library that are all on the GPU need no more than that library's current stream.
        self.is_direct = (
            call.backend == "cuda"
            and len(routine.steps) == 1
            and not isinstance(routine.steps[0], PythonStep)
            and call.library.has_current_stream
            and all(type(array) is not tuple and view_of(array).library is call.library for array in theirs)
            and all(view_of(array).device == call.device for array in arrays)
        )
        if self.is_direct:
            self._library = call.library
            self._allocations = [
                (slot, _unpacker(first, ndim), _unpacker(first + ndim, ndim), call.library.own_type(dtype))
                for slot, (first, ndim, dtype) in self._to_allocate()
            ]
            has_scratch = routine.scratch is not None
            self._minds_capture = bool(self._ours) or (has_scratch and not call.library.knows_graphs)

    def _to_allocate(self) -> list[tuple[int, Allocation]]:
        scratch = [] if self._routine.scratch is None else [(SCRATCH, self._routine.scratch)]
        return [*enumerate(self._routine.results, FIRST_RESULT), *scratch]

    def run_directly(self, slots: Slots, arrays: list[Any]) -> Any:
        library, words, made = self._library, slots.words, []
        if not self._gpu.is_current():
            return _NOT_RUN
        words[STREAM] = stream = library.current_stream(self._gpu.ordinal)
        if self._minds_capture and driver.is_capturing(stream):
            return _NOT_RUN
        try:
            for slot, shape, steps, dtype in self._allocations:
                array, words[slot] = library.empty_now(shape(words), steps(words), dtype)
                made.append(array)
        except (MemoryError, RuntimeError):
            return _NOT_RUN
        if status := self._routine.steps[0](slots.address, 0):
            driver.check_status(status)
        if open_traces.get():
            for launch in self._routine.launches:
                launch.run(None, slots)
        if self._returned == (True, 0):
            return made[0]
        return self._answer(lambda n: made[n], lambda n: library.mark_written(arrays[n]))

    def run(self, slots: Slots, arrays: list[Any], stream: Any, within: Call | None) -> Any:
        call = within or Call(stream, *(view_of(arrays[n]) for n in self._operands))
        if call.gpu is not self._gpu:
            return _NOT_RUN
        routine, words, made = self._routine, slots.words, []
        with nullcontext() if within else call, call.scope():
            for n in () if within else self._ours:
                call.keep(arrays[n][1])
            words[STREAM] = call.stream
            for slot, (first, ndim, dtype) in enumerate(routine.results, FIRST_RESULT):
                array, tensor = call.new_result(tuple(words[first : first + ndim]), dtype)
                words[slot] = tensor.address
                made.append(array)
            if routine.scratch:
                words[SCRATCH], _owner = call.take_scratch(words[routine.scratch.first])
            for step in routine.steps:
                if isinstance(step, PythonStep):
                    step.run(call, slots)
                elif status := step(slots.address, 0):
                    driver.check_status(status)
            for launch in routine.launches if open_traces.get() else ():
                launch.run(call, slots)

            def given(n: int) -> Any:
                return call.hand_back(
                    arrays[n][0] if type(arrays[n]) is tuple else arrays[n], view_of(arrays[n])
                )

            return self._answer(lambda n: call.hand_over(made[n]), given)

    def _answer(self, new: Callable[[int], Any], given: Callable[[int], Any]) -> Any:
        returned = self._returned
        if isinstance(returned, Returned):
            return (new if returned.is_new else given)(returned.position)
        return returned and tuple([(new if is_new else given)(position) for is_new, position in returned])


def _rehearse(
    program: Program,
    at: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    named: dict[str, Any],
    numbers: list[Any],
    arrays: list[Any],
) -> None:
    """Give the program a branch for this call. If the call fails, that branch leads to no ending."""
    token = rehearsing.set(script := Script())
    try:
        values = stand_ins((*args, *named.values()), script, numbers, arrays)
        returned = function(*values[: len(args)], **dict(zip(named, values[len(args) :], strict=True)))
        program.grow(at, script, len(numbers), lambda routine: _Ending(routine, script, returned, arrays))
    except UserFunctionError:
        raise
    except (Unpreparable, TypeError, ValueError, OverflowError):
        program.grow(at, script, len(numbers), None)
    finally:
        rehearsing.reset(token)
        script.tape.close()


def _new_program(kind: tuple[Any, ...], numbers: list[Any]) -> tuple[Program, Callable[..., None]]:
    for oldest in list(programs)[: len(programs) - _MOST_KINDS + 1] if len(programs) >= _MOST_KINDS else ():
        programs.pop(oldest, None)
    codes = "".join("d" if isinstance(number, float) else "q" for number in numbers)
    return programs.setdefault(kind, (Program(), struct.Struct(codes).pack_into))


def prepared(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """For a function that gets its `Call` from `open_call`, or as its first argument.

    It returns what `Result.deliver` gave, a tuple of those, or None. All that it does must follow from its
    arguments, and only the steps that it hands to `Call.then` and `check_values` may read an array's values.
    """

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        backend, arch, kernels = chosen()
        if (backend := backend or default_backend()[0]) == "cpu":
            return function(*args, **kwargs)
        named: dict[str, Any] = kwargs
        if (stream := named.get("stream")) is not None:
            named = named | {"stream": None}
        swapped = kernels and tuple([(name, freeze(kernel)) for name, kernel in kernels.items()])
        kind = [function, backend, arch, swapped, len(args), *named]
        numbers: list[Any] = []
        arrays: list[Any] = []
        try:
            slots = _idle_slots.pop()  # the driver runs without the GIL, so each thread needs its own
        except IndexError:
            slots = Slots()
        try:
            try:
                read((*args, *named.values()) if named else args, kind, numbers, arrays)
                program, pack = programs.get(key := tuple(kind)) or _new_program(key, numbers)
                pack(slots.words, 8 * FIRST_INPUT, *numbers)
            except _REFUSALS:
                program = None
            if program is None:
                return function(*args, **kwargs)
            at = program.start(slots.address, 0)
            if at not in program.endings and program.can_grow(at):
                _rehearse(program, at, function, args, named, numbers, arrays)
                at = program.start(slots.address, 0)
            if ending := program.endings.get(at):
                result = (
                    ending.run_directly(slots, arrays) if ending.is_direct and stream is None else _NOT_RUN
                )
                if result is _NOT_RUN:
                    result = ending.run(
                        slots, arrays, stream, args[0] if args and type(args[0]) is Call else None
                    )
                if result is not _NOT_RUN:
                    return result
            return function(*args, **kwargs)
        finally:
            _idle_slots.append(slots)

    return call
