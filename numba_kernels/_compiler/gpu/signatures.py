"""A jitted helper that has signatures, under our launcher: they convert its arguments and its result."""

from typing import Any

from numba.cuda import types
from numba.cuda.descriptor import cuda_target

from .callables import Emit, Rule, makes_rule
from .routines import compiling_rule


def _as_numba_sees(kind: Any) -> Any:
    is_double = isinstance(kind, types.Float) and kind.bitwidth == 64  # which a Python float is too
    return types.float64 if is_double else types.unliteral(kind)


@makes_rule("signed")
def _signed(function: Any, signatures: tuple[Any, ...]) -> Rule:
    compiled = compiling_rule(function)

    def rule(*given: Any) -> tuple[Any, Emit]:
        kinds = tuple(map(_as_numba_sees, given))
        chosen = cuda_target.typing_context.resolve_overload(function.__name__, signatures, kinds, {})
        if chosen is None:
            raise TypeError(f"the arguments are {kinds}; expected those of one of {signatures}")
        returned, emit = compiled(*chosen.args)
        wanted = returned if chosen.return_type is None else chosen.return_type

        def converting(context: Any, builder: Any, *values: Any) -> Any:
            casts = zip(values, given, chosen.args, strict=True)
            result = emit(context, builder, *(context.cast(builder, *cast) for cast in casts))
            return context.cast(builder, result, returned, wanted)

        return wanted, converting

    return rule
