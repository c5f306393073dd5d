"""Where paths through a plain kernel meet, Numba gives each variable one type: this finds those types.

`x if ok else 0.5` is a float64 on both paths, so running one path cannot tell. The function is gone through
with a sample value for each variable, until no type changes.
"""

import contextlib
from typing import Any

import numpy as np
from numba.core import ir

from .plain_arithmetic import TypedRange, converter, kind_of, meaning_of, sample_of, unified

UNKNOWN = object()
RETURNED = None, "returned"
_HARMLESS = bool, len, slice, complex


def _at_zero(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_at_zero, index))
    return slice(None) if isinstance(index, slice) else index if isinstance(index, str) else 0


class Merges:
    """`kinds[label, name]` is what a variable must be converted to at the top of that block."""

    def __init__(self, function_ir: Any, args: tuple[Any, ...]) -> None:
        self._args, self._seen = tuple(map(sample_of, args)), dict[Any, set[Any]]()
        self._samples: dict[Any, Any] = {}
        live, blocks = function_ir.variable_lifetime.livemap, function_ir.blocks
        waiting, reached = [min(blocks)], set()
        while waiting:
            reached.add(label := waiting.pop())
            values = {name: self._samples.get((label, name), UNKNOWN) for name in live[label]}
            defined = {name for name in values if (label, name) in self._samples}
            for statement in blocks[label].find_insts(ir.Assign):
                defined.add(name := statement.target.name)
                values[name] = self._evaluate(statement.value, values)
            if isinstance(last := blocks[label].terminator, ir.Return):
                self._meet(RETURNED, values[last.value.name])
            for target in last.get_targets():
                changes = [self._meet((target, name), values[name]) for name in live[target] & defined]
                if (any(changes) or target not in reached) and target not in waiting:
                    waiting.append(target)

    @property
    def returned(self) -> Any:
        return self._samples.get(RETURNED, UNKNOWN)

    @property
    def kinds(self) -> dict[Any, Any]:
        found = {}
        for place, seen in self._seen.items():
            kind = None
            for each in sorted(seen, key=str):
                kind = unified(kind, each)
            if kind and len(seen) > 1:
                found[place] = kind
        return found

    def _meet(self, place: Any, value: Any) -> bool:
        """Whether the type there has changed."""
        self._seen.setdefault(place, set()).add(kind := kind_of(value))
        if place not in self._samples:
            self._samples[place] = value
            return True
        old = self._samples[place]
        if old is UNKNOWN or (value is not UNKNOWN and kind == kind_of(old)):
            return False
        self._samples[place] = UNKNOWN
        if kind and kind_of(old) and (joint := unified(kind, kind_of(old))):
            with contextlib.suppress(TypeError, ValueError):
                self._samples[place] = converter(joint)(old)
        return bool(kind_of(self._samples[place]) != kind_of(old) or self._samples[place] is UNKNOWN)

    def _evaluate(self, node: Any, values: dict[str, Any]) -> Any:
        if isinstance(node, ir.Var):
            return values[node.name]
        if isinstance(node, ir.Arg):
            return self._args[node.index]
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            return sample_of(constant_of(node))
        try:
            return sample_of(_expression(node, {var.name: values[var.name] for var in node.list_vars()}))
        except Exception:  # a sample may be out of range, and real errors are for the real run to raise
            return UNKNOWN


def constant_of(node: Any) -> Any:
    value = node.value
    return np.uint64(value) if type(value) is int and 2**63 <= value < 2**64 else value


def _expression(node: Any, values: dict[str, Any]) -> Any:
    if node.op == "build_tuple":
        return tuple(values[item.name] for item in node.items)
    if node.op == "call":
        function, args = values[node.func.name], [values[arg.name] for arg in node.args]
        named = {name: values[arg.name] for name, arg in node.kws}
        if hasattr(function, "sample_result") and not node.vararg:
            return function.sample_result(*args, **named)
        is_harmless = meaning_of(function) is not function or any(function is f for f in _HARMLESS)
        return meaning_of(function)(*args, **named) if is_harmless and not node.vararg else UNKNOWN
    if node.op in ("binop", "inplace_binop"):
        operands = values[node.lhs.name], values[node.rhs.name]
        return meaning_of(node.fn)(*operands) if all(map(kind_of, operands)) else UNKNOWN
    if (value := values[node.value.name]) is UNKNOWN:
        return UNKNOWN
    if node.op == "unary":
        return meaning_of(node.fn)(value)
    if node.op == "getattr":
        return getattr(value, node.attr)
    if node.op in ("getitem", "static_getitem") and isinstance(value, np.ndarray | np.void | tuple):
        index = values[node.index.name] if node.op == "getitem" else node.index
        return value[index if isinstance(value, tuple) else _at_zero(index)]
    if node.op == "pair_first":
        return (
            1 if isinstance(value, range) else value.convert(1) if isinstance(value, TypedRange) else value[0]
        )
    return value if node.op in ("cast", "getiter", "iternext", "exhaust_iter") else UNKNOWN
