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
from itertools import starmap
from typing import Any, ParamSpec

from .._compiler import UserFunctionError, freeze
from . import driver
from .arguments import StandIns, layout_of, read, view_of
from .call import Call
from .programs import Program, PythonStep, Routine, Slots
from .rehearsal import CONTEXT, FIRST_INPUT, FIRST_RESULT, SCRATCH, STREAM, Returned, Script, rehearsing
from .settings import chosen, default_backend
from .symbols import Unpreparable
from .tracing import open_traces

_P = ParamSpec("_P")
_MOST_KINDS = 1024
# Whatever goes wrong with the arguments, the function itself says it best.
_REFUSALS = Unpreparable, TypeError, ValueError, OverflowError, RuntimeError, struct.error
_NOT_RUN = object()
_INPUTS = 8 * FIRST_INPUT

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
        is_direct = (
            call.backend == "cuda"
            and len(routine.steps) == 1
            and not isinstance(routine.steps[0], PythonStep)
            and call.library.has_current_stream
            and all(type(array) is not tuple and view_of(array).library is call.library for array in theirs)
            and all(view_of(array).device == call.device for array in arrays)
        )
        self.directly = self._direct_way(call.library) if is_direct else None

    def _direct_way(self, library: Any) -> Callable[[Slots, list[Any]], Any]:
        """A closure, since every attribute that is looked up shows in the time of a call."""
        routine, gpu, gives_one = self._routine, self._gpu, self._returned == Returned(True, 0)
        (launch,), ordinal, context = routine.steps, gpu.ordinal, gpu.context_handle
        current_device, current_stream = library.current_device, library.current_stream
        empty, address_of = library.empty_now, library.address_of
        traces, answer = open_traces.get, self._answer
        scratch = [(SCRATCH, routine.scratch)] if routine.scratch else []
        allocations = [
            (slot, _unpacker(first, ndim), _unpacker(first + ndim, ndim), library.own_type(dtype))
            for slot, (first, ndim, dtype) in (*enumerate(routine.results, FIRST_RESULT), *scratch)
        ]
        minds_capture = bool(self._ours or (scratch and not library.knows_graphs))

        def run(slots: Slots, arrays: list[Any]) -> Any:
            words = slots.words
            # PyTorch may call one GPU current while the driver's context is still another's.
            if words[CONTEXT] != context or current_device() != ordinal:
                with library.making_current(ordinal), gpu:
                    words[CONTEXT] = context
                    return run(slots, arrays)
            words[STREAM] = stream = current_stream(ordinal)
            if stream and minds_capture and driver.is_capturing(stream):
                return _NOT_RUN
            made = []
            try:
                for slot, shape, steps, dtype in allocations:
                    made.append(array := empty(shape(words), steps(words), dtype))
                    words[slot] = address_of(array)
            except (MemoryError, RuntimeError):
                return _NOT_RUN
            if status := launch(slots.address):
                driver.check_status(status)
            for each in routine.launches if traces() else ():
                each.run(None, slots)
            return made[0] if gives_one else answer(made, arrays, None, library)

        return run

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
                elif status := step(slots.address):
                    driver.check_status(status)
            for launch in routine.launches if open_traces.get() else ():
                launch.run(call, slots)
            return self._answer(made, arrays, call, None)

    def _answer(self, made: list[Any], arrays: list[Any], call: Call | None, library: Any) -> Any:
        def one(is_new: bool, n: int) -> Any:
            if call is None:
                return made[n] if is_new else library.mark_written(arrays[n])
            if is_new:
                return call.hand_over(made[n])
            return call.hand_back(arrays[n][0] if type(arrays[n]) is tuple else arrays[n], view_of(arrays[n]))

        returned = self._returned
        return one(*returned) if type(returned) is Returned else returned and tuple(starmap(one, returned))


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
    stand_ins = StandIns(script := Script(), numbers, arrays)
    token = rehearsing.set(script)
    try:
        values = list(map(stand_ins.of, (*args, *named.values())))
        returned = function(*values[: len(args)], **dict(zip(named, values[len(args) :], strict=True)))
        program.grow(at, script, stand_ins.count, lambda routine: _Ending(routine, script, returned, arrays))
    except UserFunctionError:
        raise
    except (Unpreparable, TypeError, ValueError, OverflowError):
        program.grow(at, script, stand_ins.count, None)
    finally:
        rehearsing.reset(token)
        script.tape.close()


def _new_program(kind: tuple[Any, ...], numbers: list[Any]) -> tuple[Program, Callable[..., None]]:
    for oldest in list(programs)[: len(programs) - _MOST_KINDS + 1] if len(programs) >= _MOST_KINDS else ():
        programs.pop(oldest, None)
    return programs.setdefault(kind, (Program(), layout_of(numbers).pack_into))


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
        kind: list[Any] = [function, backend, arch]
        values: Any = args
        stream = None
        if kernels:
            kind.append(tuple([(name, freeze(kernel)) for name, kernel in kernels.items()]))
        if kwargs:
            if (stream := kwargs.get("stream")) is not None:
                kwargs["stream"] = None  # a program is told its stream apart
            kind.append(tuple(kwargs))
            values = *args, *kwargs.values()
        numbers: list[Any] = []
        arrays: list[Any] = []
        try:
            slots = _idle_slots.pop()  # the driver runs without the GIL, so each thread needs its own
        except IndexError:
            slots = Slots()
        try:
            read(values, kind, numbers, arrays)
            program, pack = programs.get(key := tuple(kind)) or _new_program(key, numbers)
            pack(slots.words, _INPUTS, *numbers)
        except _REFUSALS:
            ending = None
        else:
            ending = program.endings.get(at := program.start(slots.address))
            if ending is None and at not in program.endings:
                if program.can_grow(at):
                    _rehearse(program, at, function, args, kwargs, numbers, arrays)
                    ending = program.endings.get(program.start(slots.address))
                elif program.is_outgrown:
                    programs.pop(key, None)
        result = _NOT_RUN
        if ending is not None:
            if stream is None and (directly := ending.directly):
                result = directly(slots, arrays)
            if result is _NOT_RUN:
                within = args[0] if args and type(args[0]) is Call else None
                result = ending.run(slots, arrays, stream, within)
        _idle_slots.append(slots)
        if result is not _NOT_RUN:
            return result
        if stream is not None:
            kwargs["stream"] = stream
        return function(*args, **kwargs)

    return call
