"""Straight-line host functions on 64-bit numbers, written in LLVM's assembly language.

Numba would need a second for each, where this takes milliseconds. Every function gets the address of an
array of 64-bit slots and, if it follows another's failed guard, the value that the guard found.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_REFUSED = -1  # what a function returns when an integer overflows, or a divisor is not positive

# {0} to {2} are the operands, {r} the result and {t} the operands' type. At "?", the function
# is bound to refuse if {r}.bad is true. It goes on until the next guard, since branches are slow.
_DIVISION = (  # the machine rounds towards 0, and Python down
    "{r}.bad = icmp slt i64 {1}, 1; ?; {r}.y = select i1 {r}.bad, i64 1, i64 {1}; "
    "{r}.q = sdiv i64 {0}, {r}.y; {r}.p = mul i64 {r}.q, {1}; {r}.m = sub i64 {0}, {r}.p; "
    "{r}.s = ashr i64 {r}.m, 63; "
)
_FITS = "{r}.n = trunc i64 {0} to i32; {r} = EXTEND i32 {r}.n to i64; {r}.bad = icmp ne i64 {r}, {0}; ?"
_COMPARISON = "{r}.c = COMPARE {t} {0}, {1}; {r} = zext i1 {r}.c to i64"
_SELECT = "{r}.c = icmp ne i64 {0}, 0; {r} = select i1 {r}.c, {t} {1}, {t} {2}"
_ON_INTEGERS = {
    **{name: f"{{r}} = {name.rstrip('_')} i64 {{0}}, {{1}}" for name in ("add", "sub", "and_", "or_")},
    **{
        name: _COMPARISON.replace("COMPARE", f"icmp {'s' * (name != 'eq')}{name}")
        for name in ("lt", "le", "eq")
    },
    "mul": "{r}.p = call {{i64, i1}} @llvm.smul.with.overflow.i64(i64 {0}, i64 {1}); "
    "{r} = extractvalue {{i64, i1}} {r}.p, 0; {r}.bad = extractvalue {{i64, i1}} {r}.p, 1; ?",
    "floordiv": _DIVISION + "{r} = add i64 {r}.q, {r}.s",
    "mod": _DIVISION + "{r}.d = and i64 {r}.s, {1}; {r} = add i64 {r}.m, {r}.d",
    "lshift": "{r} = shl i64 {0}, {1}; {r}.b = ashr i64 {r}, {1}; {r}.bad = icmp ne i64 {r}.b, {0}; ?",
    "rshift": "{r} = ashr i64 {0}, {1}",
    "bit_length": "{r}.z = call i64 @llvm.ctlz.i64(i64 {0}, i1 0); {r} = sub i64 64, {r}.z",
    "select": _SELECT,
    "float": "{r} = sitofp i64 {0} to double",
    "int32": _FITS.replace("EXTEND", "sext"),
    "uint32": _FITS.replace("EXTEND", "zext"),
}
_ON_FLOATS = {
    **{name: f"{{r}} = f{name[-3:]} double {{0}}, {{1}}" for name in ("add", "sub", "mul", "truediv")},
    **{name: _COMPARISON.replace("COMPARE", f"fcmp o{name}") for name in ("lt", "le", "eq")},
    "select": _SELECT,
    "sqrt": "{r} = call double @llvm.sqrt.f64(double {0})",
    "round": "{r}.a = call double @llvm.fabs.f64(double {0}); {r}.bad = fcmp uge double {r}.a, 9.0e18; ?; "
    "{r}.n = call double @llvm.rint.f64(double {0}); {r} = fptosi double {r}.n to i64",
    "float32": "{r}.n = fptrunc double {0} to float; {r} = fpext float {r}.n to double",
    "bits": "{r} = bitcast double {0} to i64",
    "bits32": "{r}.n = fptrunc double {0} to float; {r}.b = bitcast float {r}.n to i32; "
    "{r} = zext i32 {r}.b to i64",
}
_DECLARATIONS = """
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare double @llvm.sqrt.f64(double)
declare double @llvm.fabs.f64(double)
declare double @llvm.rint.f64(double)
"""


class Value(NamedTuple):
    text: str
    is_float: bool = False


def _value(operand: Any) -> Value:
    if isinstance(operand, float):
        return Value(f"0x{struct.pack('>d', operand).hex()}", True)
    return operand if isinstance(operand, Value) else Value(str(int(operand)))


class HostFunction:
    """One function, as it is being written. An operand is a `Value` or a Python number."""

    argument = Value("%argument")

    def __init__(self) -> None:
        self._lines = ["%slots = inttoptr i64 %start to i64*"]
        self._exits = ["refused:", f"ret i64 {_REFUSED}"]
        self._is_refused = "false"

    def _name(self) -> str:
        return f"%v{len(self._lines)}"

    def _go_on_unless(self, condition: str, exit: str) -> None:
        label = f"after{len(self._lines)}"
        self._lines += f"br i1 {condition}, label %{exit}, label %{label}", f"{label}:"

    def _refuse_if_bound_to(self) -> None:
        if self._is_refused != "false":
            self._go_on_unless(self._is_refused, "refused")
            self._is_refused = "false"

    def compute(self, operation: str, gives_float: bool, *operands: Any) -> Value:
        values, result = list(map(_value, operands)), self._name()
        table, kind = (_ON_FLOATS, "double") if values[-1].is_float else (_ON_INTEGERS, "i64")
        for line in table[operation].format(*[x.text for x in values], r=result, t=kind).split("; "):
            if line == "?":
                self._lines.append(f"{result}.any = or i1 {result}.bad, {self._is_refused}")
                self._is_refused = f"{result}.any"
            else:
                self._lines.append(line)
        return Value(result, gives_float)

    def _pointer(self, slot: int) -> str:
        self._lines.append(f"{(pointer := self._name())} = getelementptr i64, i64* %slots, i64 {slot}")
        return pointer

    def address(self, slot: int) -> Value:
        return self.compute("add", False, Value("%start"), 8 * slot)

    def load(self, slot: int, is_float: bool = False) -> Value:
        pointer = self._pointer(slot)
        self._lines.append(f"{(result := self._name())} = load i64, i64* {pointer}")
        if is_float:
            self._lines.append(f"{result}.f = bitcast i64 {result} to double")
        return Value(result + ".f" * is_float, is_float)

    def store(self, slot: int, operand: Any) -> None:
        value = self.compute("bits", False, operand) if _value(operand).is_float else _value(operand)
        self._lines.append(f"store i64 {value.text}, i64* {self._pointer(slot)}")

    def call(self, address: int, *operands: Any, may_fail: bool = False) -> None:
        """Call a C function of integers and pointers. A status other than 0 is the result, or is ignored."""
        self._refuse_if_bound_to()
        kind, status = f"i32 ({', '.join(['i64'] * len(operands))})", self._name()
        arguments = ", ".join(f"i64 {_value(operand).text}" for operand in operands)
        self._lines.append(f"{status} = call {kind} inttoptr (i64 {address} to {kind}*)({arguments})")
        if may_fail:
            return
        self._lines.append(f"{status}.bad = icmp ne i32 {status}, 0")
        self._exits += f"{status[1:]}.exit:", f"{status}.w = zext i32 {status} to i64", f"ret i64 {status}.w"
        self._go_on_unless(f"{status}.bad", f"{status[1:]}.exit")

    def require(self, operand: Any, expected: int, link: int) -> None:
        """If the two differ, go on in the function whose address is stored at `link`, and give it `operand`.

        If none is stored there yet, the result is `link`.
        """
        self._refuse_if_bound_to()
        name, found = self._name(), _value(operand).text
        self._lines.append(f"{name} = icmp ne i64 {found}, {expected}")
        self._exits += (
            f"{name[1:]}.exit:",
            f"{name}.r = call i64 @follow(i64 %start, i64 {found}, i64 {link})",
            f"ret i64 {name}.r",
        )
        self._go_on_unless(name, f"{name[1:]}.exit")

    def finish(self, result: int) -> None:
        self._refuse_if_bound_to()
        self._lines.append(f"ret i64 {result}")

    def text(self, name: str) -> str:
        return "\n".join(
            [f"define i64 @{name}(i64 %start, i64 %argument) {{", *self._lines, *self._exits, "}"]
        )


_FOLLOW = """
define internal i64 @follow(i64 %start, i64 %found, i64 %link) {
  %place = inttoptr i64 %link to i64*
  %address = load atomic i64, i64* %place acquire, align 8
  %is_open = icmp eq i64 %address, 0
  br i1 %is_open, label %open, label %linked
open:
  ret i64 %link
linked:
  %function = inttoptr i64 %address to i64 (i64, i64)*
  %result = call i64 %function(i64 %start, i64 %found)
  ret i64 %result
}
"""
# A built-in function of Python, whose `self` is a tuple that starts with the address of the function to call.
# ctypes would take five times as long. Each {Py...} becomes a call of that function of Python's C API.
_BUILT_IN = """
define i64 @function{number}(i64 %self, i64 %argument) {{
  %first = {PyTuple_GetItem}(i64 %self, i64 0)
  %address = {PyLong_AsVoidPtr}(i64 %first)
  %slots = {PyLong_AsVoidPtr}(i64 %argument)
  %function = inttoptr i64 %address to i64 (i64, i64)*
  {unless_held} %thread = {PyEval_SaveThread}()
  %result = call i64 %function(i64 %slots, i64 0)
  {unless_held} {PyEval_RestoreThread}(i64 %thread)
  %object = {PyLong_FromLongLong}(i64 %result)
  ret i64 %object
}}
"""
_C_API = {
    "PyTuple_GetItem": "i64 (i64, i64)",
    "PyEval_SaveThread": "i64 ()",
    "PyEval_RestoreThread": "void (i64)",
    **dict.fromkeys(("PyLong_AsVoidPtr", "PyLong_FromLongLong"), "i64 (i64)"),
}
_METH_O = 8


def _machine_code(texts: list[str]) -> list[tuple[int, Any]]:
    """For function0, function1 and so on: the address, and what keeps the code alive."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly("\n".join([_DECLARATIONS, _FOLLOW, *texts]))
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # Optimising would take seven times as long, to save a tenth of a microsecond in each call.
    code = target.create_target_machine(opt=0, jit=True).emit_object(module)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_target_machine(jit=True))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return [(engine.get_function_address(f"function{n}"), engine) for n in range(len(texts))]


@cache
def _built_in_makers() -> list[Callable[[Any], Any]]:
    """From a `self` to a function that holds the GIL; and to one that releases it."""
    calls = {}
    for name, kind in _C_API.items():
        address = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
        calls[name] = f"call {kind} inttoptr (i64 {address} to {kind}*)"
    texts = [_BUILT_IN.format(number=n, unless_held=mark, **calls) for n, mark in enumerate((";", ""))]
    objects, pointer = ctypes.py_object, ctypes.c_void_p
    new = ctypes.PYFUNCTYPE(objects, pointer, objects, pointer)(("PyCFunction_NewEx", ctypes.pythonapi))

    def maker(address: int, engine: Any) -> Callable[[Any], Any]:
        definition = _Definition(b"host_function", address, _METH_O, None)
        # A function reads its definition even while it is being freed, which may be as Python shuts down.
        ctypes.pythonapi.Py_IncRef(objects((definition, engine)))
        return lambda code: new(ctypes.byref(definition), code, None)

    return [maker(*code) for code in _machine_code(texts)]


class _Definition(ctypes.Structure):
    """A `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def assemble(quick: HostFunction, others: list[HostFunction]) -> tuple[int, list[Callable[[int], int]]]:
    """The address of `quick`; and all as Python functions of the slots' address. `others` free the GIL."""
    holding, releasing = _built_in_makers()
    first, *rest = _machine_code([each.text(f"function{n}") for n, each in enumerate([quick, *others])])
    return first[0], [holding(first), *map(releasing, rest)]
