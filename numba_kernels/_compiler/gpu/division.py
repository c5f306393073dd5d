"""`ceil_div`. As a device function it would not know a constant divisor, and so could not shift."""

import operator
from typing import Any

from numba.cuda import types
from numba.cuda.typing import signature

from ..language import ceil_div
from .arithmetic import promote
from .callables import Emit, is_rule


@is_rule("ceil_div")
def _ceil_div(count: Any, size: Any) -> tuple[Any, Emit]:
    if not all(isinstance(kind, types.Integer) for kind in (count, size)):
        raise TypeError(f"got {count} and {size}; expected two integers")
    kind, divisor = promote(count, size), getattr(size, "literal_value", 0)
    if divisor and isinstance(count, types.IntegerLiteral):
        result = ceil_div(count.literal_value, divisor)
        return types.literal(result), lambda context, *_: context.get_constant(types.intp, result)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        left, right = (context.cast(builder, *pair, kind) for pair in zip(values, (count, size), strict=True))
        left = builder.add(left, builder.sub(right, right.type(1)))
        if kind.signed and divisor > 0 and divisor & (divisor - 1) == 0:
            return builder.ashr(left, left.type(divisor.bit_length() - 1))
        return context.get_function(operator.floordiv, signature(kind, kind, kind))(builder, (left, right))

    return kind, emit
