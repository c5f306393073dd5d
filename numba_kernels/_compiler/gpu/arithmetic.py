"""NumPy 2's promotion rules in place of Numba's.

Numba widens every integer operation to 64 bits, and a Python float makes float32 arithmetic float64.
Under NumPy's rules `int32 + int32` is int32 and a Python number takes the type of the other operand. So
kernels need no casts, and the simulator, which computes with NumPy scalars, agrees with the GPU.
"""

import functools
import operator
from typing import Any

import numpy as np
from numba.cuda import lowering, types
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model
from numba.cuda.np.numpy_support import as_dtype, from_dtype
from numba.cuda.typing import signature

from . import quick_division
from .callables import Builtin, f64
from .constant_arrays import constant_array
from .values import Named

_NAMES = ("add", "sub", "mul", "floordiv", "mod", "truediv", "lshift", "rshift", "and_", "or_", "xor")
_ARITHMETIC = {getattr(operator, name) for name in _NAMES} | {
    getattr(operator, "i" + name.rstrip("_")) for name in _NAMES
}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}


class _PythonFloat(types.Float):
    def __init__(self) -> None:
        super().__init__("float64")
        self.name = "float"


register_model(_PythonFloat)(lambda manager, kind: models.PrimitiveModel(manager, kind, f64))
_python_float = _PythonFloat()


def _is_number(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def _is_tuple(kind: Any) -> bool:
    return isinstance(kind, types.Tuple | types.UniTuple)


@functools.cache
def promote(*kinds: Any) -> Any:
    """The type of an operation on these number types."""
    literals = [kind.literal_value for kind in kinds if isinstance(kind, types.IntegerLiteral)]
    weak = [0.0] * (_python_float in kinds) + [0] * bool(literals)
    strong = [
        as_dtype(types.unliteral(kind))
        for kind in kinds
        if kind != _python_float and not isinstance(kind, types.IntegerLiteral)
    ]
    if all(dtype.kind == "b" for dtype in strong) and weak:
        if _python_float in kinds:
            return _python_float
        strong = [np.dtype(np.int32)]
    result = np.result_type(*strong, *weak)
    if result.kind in "iu" and not all(np.iinfo(result).min <= n <= np.iinfo(result).max for n in literals):
        return types.int64
    return from_dtype(result)


def settled(kind: Any) -> Any:
    """The type that a value has once it is stored or passed on: an integer literal becomes int32."""
    return promote(kind) if isinstance(kind, types.IntegerLiteral) else kind


def _ordinary(kind: Any) -> Any:
    return types.float64 if kind == _python_float else kind


def _is_fixed(kind: Any) -> bool:
    """Whether Numba has nothing more to find out about this type, as it has about a list's."""
    return all(map(_is_fixed, kind)) if _is_tuple(kind) else _is_number(kind) or isinstance(kind, Named)


@functools.cache
def _remembered_call_type(context: Any, function: Any, args: tuple[Any, ...]) -> Any:
    return context.resolve_function_type(function, args, {})


def _call_type(context: Any, function: Any, args: Any, kws: Any) -> Any:
    """Numba tries dozens of templates for an operator, at each place and in each round of its inference."""
    if isinstance(function, types.Function) and not kws and all(map(_is_fixed, args)):
        return _remembered_call_type(context, function, tuple(args))
    return context.resolve_function_type(function, args, kws)


class NumPyTyping:
    """A view of Numba's typing context with these rules."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_value_type(self, value: Any) -> Any:
        return _python_float if type(value) is float else self._context.resolve_value_type(value)

    def resolve_value_type_prefer_literal(self, value: Any) -> Any:
        return types.maybe_literal(value) or self.resolve_value_type(value)

    def unify_pairs(self, first: Any, second: Any) -> Any:
        if first != second and _is_number(first) and _is_number(second):
            return promote(first, second)
        if first != second and _is_tuple(first) and _is_tuple(second) and len(first) == len(second):
            items = list(map(self.unify_pairs, first, second))
            return None if None in items else types.Tuple(items)
        return self._context.unify_pairs(first, second)

    def unify_types(self, *kinds: Any) -> Any:
        return functools.reduce(lambda a, b: None if a is None else self.unify_pairs(a, b), kinds)

    def can_convert(self, source: Any, target: Any) -> Any:
        return self._context.can_convert(_ordinary(source), _ordinary(target))

    def resolve_setitem(self, target: Any, index: Any, value: Any) -> Any:
        return self._context.resolve_setitem(target, index, _ordinary(value))

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        key = function.typing_key if isinstance(function, types.Function) else function
        if args and not kws and all(map(_is_number, args)):
            common = promote(*args)
            operands = [_ordinary(common)] * len(args)
            if key in _COMPARISONS:
                return _call_type(self._context, function, operands, kws)
            whole_division = key in (operator.truediv, operator.itruediv) and common in types.integer_domain
            if key in _ARITHMETIC and common != types.boolean and not whole_division:
                _call_type(self._context, function, operands, kws)  # raises if it makes no sense
                return signature(common, *operands)
            if key in (min, max, abs, operator.neg, operator.invert) and common != types.boolean:
                return _call_type(self._context, function, operands, kws).replace(return_type=common)
            if key is range:
                args = operands
        if not isinstance(function, Builtin):  # only our own functions know a Python float from a float64
            args = tuple(map(_ordinary, args))
        return _call_type(self._context, function, args, kws)


class NumPyLower(lowering.CUDALower):
    """Emits an operator at the width it was typed with, where Numba would look it up again."""

    def init(self) -> None:
        super().init()
        self.context.make_constant_array = functools.partial(constant_array, self.context)

    def lower_binop(self, result_type: Any, expr: Any, op: Any) -> Any:
        typed = self.fndesc.calltypes[expr]
        kind = _ordinary(typed.return_type)
        if op in _COMPARISONS and all(map(_is_number, typed.args)):
            operands = map(self._cast_var, (expr.lhs, expr.rhs), typed.args)
            value = self.context.get_function(op, typed)(self.builder, tuple(operands))
            return self.context.cast(self.builder, value, kind, result_type)
        if op not in _ARITHMETIC or not _is_number(kind) or typed.args != (kind, kind):
            return super().lower_binop(result_type, expr, op)
        left, right = (self._cast_var(operand, kind) for operand in (expr.lhs, expr.rhs))
        divisor = getattr(self.typeof(expr.rhs.name), "literal_value", 0)
        by_power_of_two = kind in types.signed_domain and divisor > 0 and divisor & (divisor - 1) == 0
        # Python's division rounds down, so these are exact for negative numbers too.
        if by_power_of_two and op is operator.floordiv:
            value = self.builder.ashr(left, left.type(divisor.bit_length() - 1))
        elif by_power_of_two and op is operator.mod:
            value = self.builder.and_(left, left.type(divisor - 1))
        elif op is operator.truediv and kind == types.float32 and quick_division.is_wanted.get():
            value = quick_division.divide(self.builder, left, right)
        else:
            value = self.context.get_function(op, signature(kind, kind, kind))(self.builder, (left, right))
        return self.context.cast(self.builder, value, kind, result_type)
