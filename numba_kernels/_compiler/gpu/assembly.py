"""Single PTX instructions as functions, through inline assembly."""

import inspect
from string import Template
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ..language import Asm
from .callables import Emit, Rule, i8, i32, is_rule, makes_rule
from .pointers import PointerType
from .registers import RegisterArrayType
from .values import Static

_SCALARS = {"r": types.int32, "n": types.int32, "l": types.int64, "f": types.float32, "d": types.float64}
_LETTERS = {"i32": "r", "i64": "l", "float": "f", "double": "d"}


@makes_rule("instruction")
def _instruction(function: Any, describe: Any) -> Rule:
    names = list(inspect.signature(function).parameters)

    def rule(*given: Any) -> tuple[Any, Emit]:
        known = [kind.value if isinstance(kind, Static) else kind for kind in given]
        asm = describe if isinstance(describe, Asm) else describe(*known)
        parameters = list(zip(names, asm.operands.split(), given, strict=True))
        for parameter in parameters:
            _check(*parameter)
        return _SCALARS.get(asm.result, types.none), lambda *args: _emit(asm, parameters, *args)

    return rule


def _check(name: str, role: str, kind: Any) -> None:
    if role == "p" and not isinstance(kind, PointerType):
        raise TypeError(f"{name} is {kind}; expected a pointer")
    if role in ("in", "bits", "out", "inout") and not isinstance(kind, RegisterArrayType):
        raise TypeError(f"{name} is {kind}; expected a register array")
    if role in _SCALARS and not isinstance(kind, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"{name} is {kind}; expected a real number")


def _emit(asm: Asm, parameters: list[tuple[str, str, Any]], context: Any, builder: Any, *values: Any) -> Any:
    outputs = [context.get_value_type(_SCALARS[asm.result])] if asm.result else []
    targets = [None] * len(outputs)
    places = {"result": "$0"}
    inputs: list[tuple[str, Any]] = []

    def numbered(first: int, count: int) -> str:
        return ", ".join(f"${i}" for i in range(first, first + count))

    for (name, role, kind), value in zip(parameters, values, strict=True):
        if role in ("out", "inout"):
            words = kind.words(builder, value)
            places[name] = numbered(len(outputs), len(words))
            if role == "inout":  # a number as the constraint ties an input to that output
                inputs += [(str(len(outputs) + i), builder.load(word)) for i, word in enumerate(words)]
            outputs += [word.type.pointee for word in words]
            targets += words
    for (name, role, kind), value in zip(parameters, values, strict=True):
        if role in ("in", "bits"):
            words = kind.words(builder, value, untyped=role == "bits")
            new = [(_LETTERS[str(word.type.pointee)], builder.load(word)) for word in words]
        elif role == "p":
            new = [("r" if kind.space == "shared" else "l", value)]
        elif role in _SCALARS:
            new = [(role, context.cast(builder, value, kind, _SCALARS[role]))]
        else:
            continue
        places[name] = numbered(len(outputs) + len(inputs), len(new))
        inputs += new

    constraints = [f"={_LETTERS[str(kind)]}" for kind in outputs] + [letter for letter, _ in inputs]
    operands = [value for _, value in inputs]
    result_type = (
        ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else ir.VoidType()
    )
    code = ir.InlineAsm(
        ir.FunctionType(result_type, [value.type for value in operands]),
        Template(asm.text).substitute(places),
        ",".join(constraints + ([] if asm.pure else ["~{memory}"])),
        side_effect=not asm.pure,
    )
    returned = builder.call(code, operands, attrs=("readnone", "nounwind") if asm.pure else ("convergent",))
    results = cgutils.unpack_tuple(builder, returned, len(outputs)) if len(outputs) > 1 else [returned]
    for target, value in zip(targets, results, strict=False):
        if target is not None:
            builder.store(value, target)
    return results[0] if asm.result else None


def _nvvm_call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(i32, [value.type for value in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@is_rule("compute_capability")
def _compute_capability() -> tuple[Any, Emit]:
    """NVVM answers before it optimises, so a branch on the answer is free and may hold any instruction."""

    def emit(context: Any, builder: Any) -> Any:
        question = builder.bitcast(
            context.insert_string_const_addrspace(builder, "__CUDA_ARCH"), i8.as_pointer()
        )
        return builder.sdiv(_nvvm_call(builder, "__nvvm_reflect", question), i32(10))

    return types.int32, emit
