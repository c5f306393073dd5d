"""A plain kernel as Python that computes what Numba's code would.

Numba's front end turns the function into blocks of single operations, which needs no source text. Those are
written out as Python again, each on its own line of the original, with `plain_arithmetic`'s meanings.
"""

import ast
import dis
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba.core import ir, types
from numba.core.analysis import dead_branch_prune
from numba.core.compiler import run_frontend
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.postproc import PostProcessor
from numba.np.numpy_support import as_dtype

from .interrupts import compiling
from .plain_arithmetic import (
    Operation,
    as_element,
    bit_counter,
    choose_signature,
    converter,
    kind_of,
    meaning_of,
    unified,
)
from .plain_merges import RETURNED, UNKNOWN, Merges, constant_of

_DONE = object()


class _Unsupported(Exception):
    """The function has something that no kernel can have."""


class with_numba_arithmetic:
    """Wraps a copy from `rebind`. It is translated once for each kind of arguments that it gets."""

    def __init__(self, function: Any) -> None:
        self._function, self._count = function, function.__code__.co_argcount
        self._signatures = function._jitted.signatures if function._jitted else ()
        self._versions: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, *args: Any, **named: Any) -> Any:
        args, signature = self._arguments(args, named)
        result = self._version(args)[0](*args)
        return converter(signature.return_type)(result) if signature else result

    def bound(self, args: tuple[Any, ...]) -> Callable[[], None]:
        """The kernel, for every thread to call. The first to do so translates it, which needs a thread."""
        args, signature = self._arguments(args, {})
        if signature:
            args = tuple(map(_as_declared, range(len(args)), args, signature.args))
        version = cache(lambda: self._version(args)[0])
        return lambda: version()(*args)

    def sample_result(self, *args: Any, **named: Any) -> Any:
        args, signature = self._arguments(args, named)
        if any(arg is UNKNOWN for arg in args):
            return UNKNOWN
        result = self._version(args)[1]
        return converter(signature.return_type)(result) if signature else result

    def _arguments(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        if named or len(args) != self._count:
            (bound := inspect.signature(self._function).bind(*args, **named)).apply_defaults()
            args = bound.args
        if not self._signatures:
            return args, None
        signature = choose_signature(self._signatures, args)
        return converter(tuple(signature.args))(args), signature

    @cached_property
    def _ir(self) -> Any:
        if any(step.opname == "PUSH_EXC_INFO" for step in dis.get_instructions(self._function)):
            raise _Unsupported("it has a try or a with")
        with compiling():
            has_closures = any(map(inspect.iscode, self._function.__code__.co_consts))
            function_ir = run_frontend(self._function, inline_closures=has_closures)
            # A branch on a global is dropped before types are assigned, so it widens no variable.
            dead_branch_prune(function_ir, (types.pyobject,) * function_ir.arg_count)
            PostProcessor(function_ir).run()
        return function_ir

    def _version(self, args: tuple[Any, ...]) -> tuple[Any, Any]:
        key = _key_of(args)
        if key not in self._versions:
            self._versions[key] = self._function, UNKNOWN  # for a function that calls itself
            try:
                is_packed = self._function.__code__.co_flags & inspect.CO_VARARGS
                merges = Merges(self._ir, (*args[: self._count], args[self._count :]) if is_packed else args)
                self._versions[key] = (
                    _Writer(self._function, self._ir, merges.kinds).function,
                    merges.returned,
                )
            except (_Unsupported, NumbaError, UnsupportedBytecodeError) as error:
                cause = str(error).strip().splitlines()[0]
                name = self._function.__name__
                message = f"{name} will not compile for a GPU, and is run with Python's arithmetic: {cause}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._versions[key]


def _as_declared(position: int, array: Any, kind: Any) -> Any:
    """Numba takes any array's bytes for what a kernel's signature says. Only a change of sign is sane."""
    if not isinstance(kind, types.Array):
        return array
    dtype = as_dtype(kind.dtype)
    if (
        hasattr(array, "flags")
        and array.ndim == kind.ndim
        and (kind.layout == "A" or array.flags[kind.layout])
    ):
        if array.dtype == dtype:
            return array
        if {array.dtype.kind, dtype.kind} == {"i", "u"} and array.itemsize == dtype.itemsize:
            return array.view(dtype)
    raise TypeError(f"argument {position} does not match the signature; expected {kind}")


def _key_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_key_of(item) for item in value])
    return kind_of(value) or (getattr(value, "dtype", None), getattr(value, "ndim", None))


def with_signatures(function: Any) -> Any:
    """Wraps a copy that keeps NumPy's arithmetic, so that its signatures convert arguments and result."""

    def strong(value: Any) -> Any:
        """To NumPy, a Python int would take the other operand's type."""
        return (
            tuple(map(strong, value))
            if type(value) is tuple
            else np.int64(value)
            if type(value) is int
            else value
        )

    def converting(*args: Any, **named: Any) -> Any:
        args = inspect.signature(function).bind(*args, **named).args
        signature = choose_signature(function._jitted.signatures, args)
        result = function(*strong(converter(tuple(signature.args))(args)))
        return strong(converter(signature.return_type)(result))

    return converting if function._jitted and function._jitted.signatures else function


def _merged(value: Any, kind: Any) -> Any:
    found = kind_of(value)
    return value if found in (None, kind) else converter(unified(found, kind))(value)


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    if len(values := tuple(values)) != count:
        raise ValueError(f"there are {len(values)} values to unpack; expected {count}")
    return values


class _Writer:
    """The blocks stand one after the other in a loop, and `_block_` says whose turn it is."""

    def __init__(self, function: Any, function_ir: Any, merges: dict[Any, Any]) -> None:
        code = function.__code__
        self._scope, self._names = dict(function.__globals__), dict[str, str]()
        self._merges, self._own_names = merges, {*code.co_varnames, *code.co_cellvars}
        self._text: list[tuple[str, int]] = []
        self._definitions = defaultdict[str, list[Any]](list)
        for block in function_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                self._definitions[assignment.target.name].append(assignment.value)
        self._parameters = [f"_argument{n}_" for n in range(function_ir.arg_count)]
        declared = list(self._parameters)
        if code.co_flags & inspect.CO_VARARGS:
            declared[-1] = "*" + declared[-1]

        self._line = code.co_firstlineno
        self._write(0, f"def kernel({', '.join(declared)}):")
        self._write(1, f"_block_ = {min(function_ir.blocks)}")
        self._write(1, "while True:")
        for label, block in sorted(function_ir.blocks.items()):
            self._line = code.co_firstlineno
            self._write(2, f"if _block_ == {label}:")
            self._convert_merged(label)
            for statement in block.body:
                self._line = max(statement.loc.line, code.co_firstlineno)
                self._statement(statement)

        tree = ast.parse("\n".join(text for text, _ in self._text))
        node: Any
        for node in ast.walk(tree):
            if hasattr(node, "lineno"):
                node.lineno = node.end_lineno = self._text[node.lineno - 1][1]
                node.col_offset = node.end_col_offset = -1
        exec(compile(tree, code.co_filename, "exec"), self._scope, made := dict[str, Any]())
        self.function = made["kernel"]
        self.function.__code__ = self.function.__code__.replace(co_name=code.co_name)

    def _write(self, depth: int, text: str) -> None:
        self._text.append((" " * depth + text, self._line))

    def _constant(self, value: Any) -> str:
        self._scope[name := f"_constant{len(self._scope)}_"] = value
        return name

    def _name(self, variable: Any) -> str:
        return self._names.setdefault(getattr(variable, "name", variable), f"_value{len(self._names)}_")

    def _call(self, function: Any, *args: str) -> str:
        return f"{self._constant(function)}({', '.join(args)})"

    def _callee(self, variable: Any) -> str:
        """A global's meaning is looked up once, here."""
        given = self._definitions[variable.name]
        if len(given) == 1 and isinstance(given[0], ir.Global) and given[0].value is not ir.UNDEFINED:
            return self._constant(meaning_of(given[0].value))
        return self._call(meaning_of, self._name(variable))

    def _convert_merged(self, label: int) -> None:
        for (place, variable), kind in self._merges.items():
            if place == label:
                name = self._name(variable)
                self._write(3, f"try: {name} = {self._call(_merged, name, self._constant(kind))}")
                self._write(3, "except UnboundLocalError: pass")

    def _statement(self, node: Any) -> None:
        name = self._name
        if isinstance(node, ir.Assign):
            own = node.target.name.partition(".")[0]  # it gets the value too, for the sake of breakpoint()
            also = f"{own} = " if own in self._own_names and own.isidentifier() else ""
            text = f"{name(node.target)} = {also}{self._value(node.value)}"
        elif isinstance(node, ir.SetItem):
            target = name(node.target)
            value = self._call(as_element, name(node.value), self._call(getattr, target, "'dtype'", "None"))
            text = f"{target}[{name(node.index)}] = {value}"
        elif isinstance(node, ir.SetAttr):
            text = f"{name(node.target)}.{node.attr} = {name(node.value)}"
        elif isinstance(node, ir.Jump):
            text = f"_block_ = {node.target}"
        elif isinstance(node, ir.Branch):
            text = f"_block_ = {node.truebr} if {name(node.cond)} else {node.falsebr}"
        elif isinstance(node, ir.Return):
            kind, value = self._merges.get(RETURNED), name(node.value)
            text = f"return {self._call(_merged, value, self._constant(kind)) if kind else value}"
        elif isinstance(node, ir.Raise) and node.exception:
            text = f"raise {name(node.exception)}"
        elif isinstance(node, ir.Del):
            text = "pass"
        else:
            raise _Unsupported(f"line {self._line} has no place in a kernel")
        self._write(3, text)

    def _value(self, node: Any) -> str:
        name = self._name
        if isinstance(node, ir.Var):
            return name(node)
        if isinstance(node, ir.Arg):
            return self._parameters[node.index]
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            return str(node.name) if node.value is ir.UNDEFINED else self._constant(constant_of(node))
        match getattr(node, "op", None):
            case "binop" | "inplace_binop":
                x, y, type_of = name(node.lhs), name(node.rhs), self._constant(type)
                if not isinstance(meaning := meaning_of(node.fn), Operation):
                    return self._call(meaning, x, y)
                return f"{self._constant(meaning)}[{type_of}({x}), {type_of}({y})]({x}, {y})"
            case "unary":
                return self._call(meaning_of(node.fn), name(node.value))
            case "call":
                args = [*map(name, node.args), *(f"{key}={name(value)}" for key, value in node.kws)]
                args += [f"{stars}{name(x)}" for stars, x in (("*", node.vararg), ("**", node.varkwarg)) if x]
                return f"{self._callee(node.func)}({', '.join(args)})"
            case "getattr" if node.attr == "bit_count":
                return self._call(bit_counter, name(node.value))
            case "getattr":
                return f"{name(node.value)}.{node.attr}"
            case "getitem":
                return f"{name(node.value)}[{name(node.index)}]"
            case "static_getitem":
                return f"{name(node.value)}[{self._constant(node.index)}]"
            case "build_tuple" | "build_list":
                items = "".join(f"{name(item)}, " for item in node.items)
                return f"({items})" if node.op == "build_tuple" else f"[{items}]"
            case "getiter":
                return self._call(iter, name(node.value))
            case "iternext":
                return self._call(next, name(node.value), self._constant(_DONE))
            case "pair_second":
                return f"{name(node.value)} is not {self._constant(_DONE)}"
            case "pair_first" | "cast":
                return name(node.value)
            case "exhaust_iter":
                return self._call(_unpacked, name(node.value), str(node.count))
            case "null" | "undef":
                return "None"
        raise _Unsupported(f"line {self._line} has no place in a kernel")
