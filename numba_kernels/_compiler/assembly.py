"""Single PTX instructions as functions, through inline assembly."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from string import Template
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from .callables import Emit, F, builtin, i8, i32
from .pointers import PointerType
from .registers import RegisterArrayType
from .values import Static

_SCALARS = {"r": types.int32, "n": types.int32, "l": types.int64, "f": types.float32, "d": types.float64}
_LETTERS = {"i32": "r", "i64": "l", "float": "f", "double": "d"}


@dataclass(frozen=True)
class Asm:
    """PTX text in which `$name` stands for the parameter of that name, and `$result` for the result.

    `operands` has one word for each parameter. A number is "r" (int32), "l" (int64), "f" (float32),
    "d" (float64) or "n" (a constant); a pointer is "p"; "-" is not passed. A register array is "in", "out",
    "inout" or "bits" (an input in untyped registers), and becomes the list of its registers.
    """

    text: str
    operands: str = ""
    result: str = ""
    pure: bool = False  # depends on its operands alone, so the compiler may move, merge or drop it


def instruction(describe: Asm | Callable[..., Asm]) -> Callable[[F], F]:
    """Compile calls of the decorated function to `describe`; its body is the meaning in Python.

    Where the text depends on the operands, `describe` is a function. It gets static values as they are,
    and for the rest a type: pointers have `dtype` and `space`, register arrays `dtype`, `size` and `nbytes`.
    """

    def declare(function: F) -> F:
        names = list(inspect.signature(function).parameters)

        def rule(*given: Any) -> tuple[Any, Emit]:
            known = [kind.value if isinstance(kind, Static) else kind for kind in given]
            asm = describe if isinstance(describe, Asm) else describe(*known)
            parameters = list(zip(names, asm.operands.split(), given, strict=True))
            for parameter in parameters:
                _check(*parameter)
            return _SCALARS.get(asm.result, types.none), lambda *args: _emit(asm, parameters, *args)

        return builtin(rule)(function)

    return declare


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


def special_register(name: str) -> Callable[[F], F]:
    """Compile calls to a read of `%name`. LLVM knows these registers' ranges, which assembly would hide."""
    return builtin(
        lambda: (types.int32, lambda _, builder: _nvvm_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}"))
    )


def _emit_capability(context: Any, builder: Any) -> Any:
    question = context.insert_string_const_addrspace(builder, "__CUDA_ARCH")
    return builder.sdiv(
        _nvvm_call(builder, "__nvvm_reflect", builder.bitcast(question, i8.as_pointer())), i32(10)
    )


# NVVM answers before it optimises, so a branch on the answer costs nothing and may hold any instruction.
compute_capability = builtin(lambda: (types.int32, _emit_capability))
