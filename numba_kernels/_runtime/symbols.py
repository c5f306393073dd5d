"""Numbers that remember how they were computed, so that host code which ran once can be compiled.

A `Symbol` stands for a length, a stride, an address or a scalar of a call, and knows its value in that call.
Arithmetic gives new symbols. Whatever lets Python act on the value, such as a comparison or `int(x)`, adds a
guard to the tape: what the code goes on to do holds for every call that passes the same guards.

So host code is always right with symbols, but each outcome of each guard has to be rehearsed once. Where the
outcome changes no kernel, use `minimum`, `maximum`, `if_less` and the `as_` conversions, which need none.
"""

import math
import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ScalarArgument

ALIGNMENT = 256  # of every new result and piece of scratch memory


class Unpreparable(Exception):
    """The call needs something that a program cannot do, so its Python runs each time."""


def _in_range(dtype: np.dtype) -> Callable[[int], int]:
    return lambda x: int(dtype.type(x))


# Each operation's meaning. `_compiler.host_assembly` has the machine's.
_MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "truediv")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "and_", "or_", "lt", "le", "eq")},
    "select": lambda condition, then, otherwise: then if condition else otherwise,
    "bit_length": int.bit_length,
    "sqrt": math.sqrt,
    "round": round,
    "float": float,
    "float32": lambda x: float(np.float32(x)),
    "int32": _in_range(_dtypes.int32),
    "uint32": _in_range(np.dtype(np.uint32)),
    "bits": lambda x: struct.unpack("q", struct.pack("d", x))[0],
    "bits32": lambda x: struct.unpack("I", struct.pack("f", x))[0],
}


def _fits(number: float) -> bool:
    return type(number) is not int or -(2**63) <= number < 2**63


class Tape:
    """The symbols and guards of one rehearsal."""

    def __init__(self) -> None:
        self.guards: list[Symbol] = []  # each must have the value that it has now
        self._known: dict[Any, Symbol] = {}
        self._inputs, self.is_closed = 0, False

    def input(self, value: float) -> "Symbol":
        """The next of the call's numbers."""
        self._inputs += 1
        return self._symbol(("input", self._inputs), (self._inputs - 1,), value)

    def _symbol(self, formula: tuple[Any, ...], operands: tuple[Any, ...], value: Any) -> "Symbol":
        kind = _Real if isinstance(value, float) else _Integer
        self._known[formula] = symbol = kind(self, formula[0], operands, value, hash(formula))
        return symbol

    def apply(self, operation: str, *operands: Any) -> "Symbol":
        """At least one of the operands is a symbol."""
        assert not self.is_closed, "a symbol has outlived its rehearsal"
        # Numbers that differ may have the same hash, such as -1 and -2, but their texts have not.
        formula = operation, *[x.formula if isinstance(x, Symbol) else repr(x) for x in operands]
        if (known := self._known.get(formula)) is not None:
            return known
        values = [x.value if isinstance(x, Symbol) else x for x in operands]
        result = _MEANINGS[operation](*values)
        if not all(map(_fits, (*values, result))) or (operation.endswith("shift") and values[1] > 63):
            raise Unpreparable("a number needs more than 64 bits")
        return self._symbol(formula, operands, int(result) if isinstance(result, bool) else result)

    def guard(self, symbol: Any) -> Any:
        """The value, on which Python may now act."""
        if not isinstance(symbol, Symbol):
            return symbol
        if not symbol.is_fixed:
            if isinstance(symbol, _Real):
                self.guard(self.apply("bits", symbol))
            else:
                self.guards.append(symbol)
            symbol.is_fixed = True
        return symbol.value

    def close(self) -> None:
        self._known, self.is_closed = {}, True


def _binary(operation: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return _combine(operation, other, self) if reflected else _combine(operation, self, other)

    return method


def _comparison(operation: str, reflected: bool = False, negated: bool = False) -> Callable[[Any, Any], Any]:
    compare = _binary(operation, reflected)

    def method(self: Any, other: Any) -> Any:
        outcome = compare(self, other)
        return outcome if outcome is NotImplemented else bool(self.tape.guard(outcome)) != negated

    return method


class Symbol:
    """An int or a float. It cannot be hashed, so that no cache and no static configuration can keep one."""

    __slots__ = ("formula", "is_fixed", "operands", "operation", "tape", "value")
    __array_ufunc__ = None  # so that a NumPy scalar leaves an operation to us

    def __init__(
        self, tape: Tape, operation: str, operands: tuple[Any, ...], value: Any, formula: int
    ) -> None:
        self.tape, self.operation, self.operands, self.value = tape, operation, operands, value
        self.formula = formula  # the same in every rehearsal that computes it in the same way
        self.is_fixed = False  # by a guard

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", True)
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", True)
    __le__, __ge__ = _comparison("le"), _comparison("le", True)
    __eq__, __ne__ = _comparison("eq"), _comparison("eq", negated=True)

    def __hash__(self) -> int:
        raise AssertionError("a symbol is hashed; where a kernel depends on a length, say int(length)")

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(self.tape.guard(self))

    def __float__(self) -> float:
        return float(self.tape.guard(self))

    def __pow__(self, exponent: float) -> Any:
        return self.tape.guard(self) ** exponent

    def __repr__(self) -> str:
        return f"<symbol, now {self.value}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    @property
    def real(self) -> "Symbol":
        return self

    imag = 0


@numbers.Integral.register
class _Integer(Symbol):
    __slots__ = ()

    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __lshift__, __rlshift__ = _binary("lshift"), _binary("lshift", True)
    __rshift__, __and__, __or__ = _binary("rshift"), _binary("and_"), _binary("or_")
    __index__ = Symbol.__int__

    def __round__(self) -> Symbol:
        return self

    def bit_length(self) -> Any:
        return _apply("bit_length", _plain(abs(self)))


@numbers.Real.register
class _Real(Symbol):
    __slots__ = ()

    def __round__(self) -> Any:
        return _apply("round", _plain(self))


def _plain(number: Any) -> Any:
    """An int, a float, or a symbol that can still vary."""
    if isinstance(number, Symbol):
        return number.value if number.is_fixed else number
    if type(number) in (int, float):
        return number
    return (
        _plain(number.item())
        if isinstance(number, np.generic | Scalar)
        else int(number)
        if isinstance(number, int)
        else number
    )


def as_float(number: Any) -> Any:
    """`float(number)`, with no guard."""
    if isinstance(number := _plain(number), Symbol):
        return number if isinstance(number, _Real) else number.tape.apply("float", number)
    return float(number)


def as_index(number: Any) -> Any:
    """`operator.index(number)`, with no guard."""
    return number if isinstance(number, _Integer) else operator.index(number)


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    """Both as floats if one is."""
    left, right = _plain(left), _plain(right)
    if isinstance(left, _FLOATS) != isinstance(right, _FLOATS):
        return as_float(left), as_float(right)
    return left, right


def _apply(operation: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand.tape.apply(operation, *operands)
    return _MEANINGS[operation](*operands)


def _combine(operation: str, left: Any, right: Any) -> Any:
    left, right = (as_float(left), as_float(right)) if operation == "truediv" else _alike(left, right)
    if operation in ("eq", "le", "lt"):
        if (left is right and isinstance(left, _Integer)) or not (_fits(left) and _fits(right)):
            return _MEANINGS[operation](*(x.value if isinstance(x, Symbol) else x for x in (left, right)))
    elif operation in ("add", "mul") and not isinstance(left, Symbol):
        left, right = right, left
    if type(right) is int and isinstance(left, _Integer):
        return _with_constant(operation, left, right)
    return _apply(operation, left, right)


def _with_constant(operation: str, left: _Integer, right: int) -> Any:
    """Strides go from elements to bytes and back all the time, which should cost nothing."""
    if (operation, right) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)):
        return left
    if operation in ("floordiv", "mod") and right > 0:
        factor = left.operands[1] if left.operation == "mul" and type(left.operands[1]) is int else 1
        if factor % right == 0:
            return 0 if operation == "mod" else left.operands[0] * (factor // right)
        if right.bit_count() == 1:
            return left & (right - 1) if operation == "mod" else left >> (right.bit_length() - 1)
    return left.tape.apply(operation, left, right)


def if_less(left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left < right else otherwise`"""
    if not (isinstance(left, Symbol) or isinstance(right, Symbol)):
        return then if left < right else otherwise
    condition = _combine("lt", left, right)
    if not isinstance(condition, Symbol) or condition.is_fixed:
        return then if _plain(condition) else otherwise
    return _apply("select", condition, *_alike(then, otherwise))


def minimum(first: Any, *others: Any) -> Any:
    for other in others:
        first = if_less(other, first, other, first)
    return first


def maximum(first: Any, *others: Any) -> Any:
    for other in others:
        first = if_less(first, other, other, first)
    return first


def ceil_to(number: Any, multiple: int) -> Any:
    return (number + multiple - 1) // multiple * multiple


def square_root(number: Any) -> Any:
    return _apply("sqrt", as_float(number))


def cheapest(costs: Sequence[Any]) -> int:
    """The position of the first of the least. Only that position is guarded, not the order of the others."""
    position, least = 0, costs[0]
    for later, cost in enumerate(costs[1:], 1):
        position, least = if_less(cost, least, later, position), minimum(least, cost)
    return int(position)


class Scalar(ScalarArgument):
    """Stands for a NumPy scalar. A complex one has two parts."""

    __slots__ = ("parts",)

    def __init__(self, dtype: np.dtype, *parts: Any) -> None:
        self.dtype, self.parts = dtype, parts

    def item(self) -> Any:
        (only,) = self.parts
        return only

    @property
    def real(self) -> "Scalar":
        return Scalar(np.dtype(type(self.dtype.type().real)), self.parts[0])

    @property
    def imag(self) -> Any:
        return Scalar(self.real.dtype, self.parts[1]) if self.dtype.kind == "c" else 0

    def __eq__(self, other: Any) -> bool:
        return bool(self.parts[0] == other.real and (*self.parts, 0)[1] == other.imag)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self.item())

    def words(self) -> list[Any]:
        """For each part, the integer whose low bytes a kernel reads."""
        if self.dtype.kind in "iu":
            return list(self.parts)
        return [_apply("bits" if self.real.dtype.itemsize == 8 else "bits32", part) for part in self.parts]


_FLOATS = float, _Real
_OPERANDS = int, float, Symbol, Scalar, np.integer, np.floating


@numbers.Complex.register
class Complex:
    """Stands for a Python complex number, on its way to `as_scalar`."""

    def __init__(self, real: Symbol, imag: Symbol) -> None:
        self.real, self.imag = real, imag


def as_scalar(dtype: np.dtype, number: Any) -> Any:
    """`dtype.type(number)`, for a kernel."""
    number = number.item() if isinstance(number, Scalar) else number
    if not isinstance(number, Symbol | Complex):
        return dtype.type(number)
    if dtype.kind == "c":
        half = np.dtype(type(dtype.type().real))
        return Scalar(dtype, *(as_scalar(half, part).item() for part in (number.real, number.imag)))
    number = as_float(number) if dtype.kind == "f" else round(number)  # type: ignore[call-overload]
    return Scalar(dtype, number if dtype.itemsize == 8 else _apply(_dtypes.NAMES[dtype], number))


def as_int32(number: Any) -> Any:
    return as_scalar(_dtypes.int32, number)


def as_uint32(number: Any) -> Any:
    return as_scalar(_dtypes.BY_NAME["uint32"], number)


def as_int64(number: Any) -> Any:
    return as_scalar(_dtypes.int64, number)


class NewAddress:
    """An address in memory that is allocated only after the guards have passed.

    All that a guard can ask is how it is aligned. `slot` is where a program is told the memory's start.
    """

    __slots__ = ("offset", "slot")

    def __init__(self, slot: int, offset: Any = 0) -> None:
        self.slot, self.offset = slot, offset

    def __add__(self, nbytes: Any) -> "NewAddress":
        return NewAddress(self.slot, self.offset + nbytes)

    def __mod__(self, nbytes: int) -> Any:
        assert ALIGNMENT % nbytes == 0
        return self.offset % nbytes


def is_symbolic(number: Any) -> bool:
    return isinstance(number, Symbol | NewAddress)
