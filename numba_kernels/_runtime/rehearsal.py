"""A call on stand-ins, whose numbers are symbols: it does nothing, and notes down what it would have done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._compiler import ceil_div
from .call import Call, KernelLaunch
from .symbols import ALIGNMENT, Complex, NewAddress, Tape, Unpreparable, is_symbolic, maximum
from .tensor import Shape, Tensor

# A program's first slots. Once its guards have passed, it notes the driver's context, and is told the rest.
CONTEXT, STREAM, SCRATCH, FIRST_RESULT, FIRST_INPUT = 0, 1, 2, 3, 16
_MOST_STEPS = 256


class Returned(NamedTuple):
    """One of the call's arrays, or one of its new results."""

    is_new: bool
    position: int


@dataclass
class Script:
    """What a rehearsal has noted. A stand-in's `owner` is its position among the call's arrays."""

    tape: Tape = field(default_factory=Tape)
    call: Any = None
    results: list[Tensor] = field(default_factory=list)
    scratch_bytes: Any = None  # the most that is in use at one time
    steps: list[Any] = field(default_factory=list)  # each a `KernelLaunch`, or a function and its arguments

    def add(self, step: Any) -> None:
        if len(self.steps) == _MOST_STEPS:
            raise Unpreparable("the call has too many launches")
        self.steps.append(step)


rehearsing: ContextVar[Script | None] = ContextVar("numba_kernels_rehearsing", default=None)


def open_call(stream: Any, *operands: Tensor | None) -> Call:
    """The `Call` of a function that is `prepared`."""
    script = rehearsing.get()
    return Rehearsal(script, *operands) if script else Call(stream, *operands)


def check_values(check: Callable[..., None], *args: Any) -> None:
    """`check(*args)`, with the values of those that are tensors on the host. It runs before any launch."""
    if script := rehearsing.get():
        script.add((check_values, (check, *args)))
    else:
        check(*(arg.numpy() if isinstance(arg, Tensor) else arg for arg in args))


def as_flag(value: Any) -> bool:
    """`bool(value)`, which the stand-in for an array or a complex number cannot tell."""
    if rehearsing.get() and isinstance(value, Tensor | Complex):
        raise Unpreparable("a flag is no bool")
    return bool(value)


class Rehearsal(Call):
    def __init__(self, script: Script, *operands: Tensor | None, within: Call | None = None) -> None:
        super().__init__(None, *operands)
        if within:
            self.backend, self.gpu, self.device = within.backend, within.gpu, within.device
            self.arch, self.multiprocessors = within.arch, within.multiprocessors
        if self.backend == "cpu":
            raise Unpreparable("the call runs on the CPU")
        if not all(is_symbolic(tensor.address) for tensor in self.operands):
            raise Unpreparable("an array was made from a constant, such as True")
        self._script, self._top, script.call = script, 0, self

    def __exit__(self, *_: object) -> None:
        if self.gpu:
            self.gpu.__exit__()

    def keep(self, tensor: Tensor) -> None:
        """A prepared call keeps all the tensors of ours that it is given."""

    def then(self, step: Callable[..., None], *args: Any) -> None:
        self._script.add((step, args))

    def _send(self, launch: KernelLaunch) -> None:
        self._script.add(launch)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._top
        yield
        self._top = outer

    def take_scratch(self, nbytes: int) -> tuple[Any, Any]:
        """All the pieces lie in one allocation."""
        address, most = NewAddress(SCRATCH, self._top), self._script.scratch_bytes
        self._top = (self._top // ALIGNMENT + ceil_div(nbytes, ALIGNMENT)) * ALIGNMENT
        self._script.scratch_bytes = maximum(self._top, ALIGNMENT if most is None else most)
        return address, None

    def new_result(self, shape: Shape, dtype: np.dtype) -> tuple[Any, Tensor]:
        position = len(results := self._script.results)
        address: Any = NewAddress(FIRST_RESULT + position)
        results.append(
            Tensor(address, shape, None, dtype, self.gpu.ordinal if self.result_on_device else None, None)
        )
        return Returned(True, position), results[-1]

    def hand_over(self, array: Any) -> Any:
        return array

    def hand_back(self, array: Any, target: Tensor) -> Any:
        return Returned(False, target.owner)
