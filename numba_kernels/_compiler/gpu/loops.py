"""Loops that LLVM is told to unroll in full, or not at all."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.datamodel import models
from numba.cuda.extending import lower_builtin, register_model

from .callables import Emit, i32, makes_rule


class _Steps(types.SimpleIteratorType):
    def __init__(self, unrolling: str) -> None:
        self.unrolling = unrolling
        super().__init__(f"range iterator, unrolling: {unrolling}", types.int32)


class _Range(types.SimpleIterableType):
    def __init__(self, unrolling: str) -> None:
        super().__init__(f"range, unrolling: {unrolling}", _Steps(unrolling))


_BOUNDS = ir.LiteralStructType([i32] * 4)  # the next value, the step, the way left to go, and a step of that
register_model(_Range)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BOUNDS))
register_model(_Steps)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BOUNDS.as_pointer()))


@lower_builtin("getiter", _Range)
def _start(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    # Field by field: LLVM finds no trip count in a counter that is part of a struct value.
    state = cgutils.alloca_once(builder, _BOUNDS)
    for field, value in enumerate(cgutils.unpack_tuple(builder, values[0], 4)):
        builder.store(value, cgutils.gep_inbounds(builder, state, 0, field))
    return state


@lower_builtin("iternext", _Steps)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, typed: Any, values: Any, result: Any) -> None:
    request_unrolling(builder, typed.args[0].unrolling)
    fields = [cgutils.gep_inbounds(builder, values[0], 0, field) for field in range(4)]
    current, step, left, stride = map(builder.load, fields)
    result.set_valid(builder.icmp_signed(">", left, i32(0)))
    result.yield_(current)
    builder.store(builder.add(current, step), fields[0])
    builder.store(builder.sub(left, stride), fields[2])


class _LoopId(ir.values.MDValue):
    """A metadata node that lists itself, and so cannot be hashed by its content."""

    __hash__ = object.__hash__


def _jumps_to(jump: Any, block: Any) -> bool:
    return jump is not None and any(operand is block for operand in jump.operands)


def request_unrolling(builder: Any, unrolling: str = "full") -> None:
    """LLVM reads the request off the jumps back to the loop's head. Those are yet to be emitted."""
    module, head = builder.module, builder.block
    loop = _LoopId(module, [], name=str(len(module.metadata)))
    # An inner loop's count may be known only once the outer one is unrolled. Unrolled in part before that,
    # it would stay a loop, and the register arrays that it indexes would go to local memory.
    requests = unrolling, "runtime.disable"
    loop.operands = (loop, *(module.add_metadata([f"llvm.loop.unroll.{each}"]) for each in requests))
    # In a long loop Python puts a prefix before the head's instruction, which Numba makes a block of.
    targets = [head, *(block for block in builder.function.blocks if _jumps_to(block.terminator, head))]
    set_terminator = builder._set_terminator

    def set_marked_terminator(jump: Any) -> Any:
        if any(_jumps_to(jump, target) for target in targets):
            # LLVM would merge an empty block away, and the request with it.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            jump.metadata["llvm.loop"] = loop
        return set_terminator(jump)

    builder._set_terminator = set_marked_terminator


def _rule(unrolling: str, *given: Any) -> tuple[Any, Emit]:
    if not 1 <= len(given) <= 3 or not all(isinstance(kind, types.Integer) for kind in given):
        raise TypeError(f"got ({', '.join(map(str, given))}); expected one to three integers")

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        bounds = [context.cast(builder, *pair, types.int32) for pair in zip(values, given, strict=True)]
        bounds = [i32(0), *bounds] if len(bounds) == 1 else bounds
        start, stop, step = [*bounds, i32(1)][:3]
        sign = builder.select(builder.icmp_signed(">", step, i32(0)), i32(1), i32(-1))
        way = builder.mul(builder.sub(stop, start), sign)  # a count of steps would take a division
        return cgutils.make_anonymous_struct(builder, [start, step, way, builder.mul(step, sign)])

    return _Range(unrolling), emit


makes_rule("loop")(lambda unrolling: partial(_rule, unrolling))
