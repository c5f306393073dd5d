"""Evaluates what is known at compile time, before Numba assigns types."""

import inspect
import operator
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core import ir, ir_utils
from numba.cuda.core.rewrites import Rewrite, register_rewrite

from ..language import declaration_of, is_static
from .values import Frozen, Static

_DATA = (int, float, complex, str, tuple, frozenset, np.generic, np.dtype)
_CONTAINERS = (tuple, list, dict, str, np.ndarray, np.void)
_PURE = (min, max, len, abs, bool, int, float, np.dtype)


class _Unknown(Exception):
    """The value exists only at run time."""


class _Argument:
    """A run-time argument. Its type may still know something, such as a register array's shape."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind


def _from_type(kind: Any) -> Any:
    if isinstance(kind, Static):
        return kind.value
    if isinstance(kind, types.BooleanLiteral | types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, types.Omitted) and kind.value == ():
        return ()
    return _Argument(kind)


class _Evaluator:
    def __init__(self, state: Any) -> None:
        self.argument_types = state.args
        self.definitions = ir_utils.build_definitions(state.func_ir.blocks)

    def known(self, node: Any) -> Any:
        value = self.partial(node)
        if isinstance(value, _Argument):
            raise _Unknown
        return value

    def data(self, node: Any) -> Any:
        """A known value to compute with. `cuda.threadIdx.x` and its kin only stand for one."""
        value = self.known(node)
        if value is None or isinstance(value, _DATA) or is_static(value):
            return value
        raise _Unknown

    def partial(self, node: Any) -> Any:
        if isinstance(node, ir.var_types):
            # Taking the definition out while it is evaluated ends any cycle.
            found = self.definitions.pop(node.name, [])
            try:
                if len(found) != 1:
                    raise _Unknown
                return self.partial(found[0])
            finally:
                self.definitions[node.name] = found
        if isinstance(node, ir.const_types + ir.global_types + ir.freevar_types):
            if node.value is ir.UNDEFINED:
                raise _Unknown
            return node.value.value if isinstance(node.value, Frozen) else node.value
        if isinstance(node, ir.arg_types) and node.index < len(self.argument_types or ()):
            return _from_type(self.argument_types[node.index])
        if isinstance(node, ir.expr_types):
            try:
                return self.expression(node)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                pass  # left for Numba to report, if the line is reachable
        raise _Unknown

    def expression(self, node: Any) -> Any:
        if node.op == "getattr":
            owner = self.partial(node.value)
            if isinstance(owner, _Argument):
                return _from_type(owner.kind.attribute(node.attr))
            return getattr(owner, node.attr)
        if node.op == "binop":
            return node.fn(self.data(node.lhs), self.data(node.rhs))
        if node.op == "unary":
            return node.fn(self.data(node.value))
        if node.op == "build_tuple":
            return tuple(map(self.data, node.items))
        if node.op in ("getitem", "static_getitem"):
            index = self.known(node.index) if node.op == "getitem" else node.index
            if not isinstance(owner := self.known(node.value), _CONTAINERS) and not is_static(owner):
                raise _Unknown  # what it holds is not in the cache's key
            return operator.getitem(owner, index)
        if node.op == "exhaust_iter":
            return self.known(node.value)
        if node.op == "call" and not node.kws and not node.vararg:
            function = self.known(node.func)
            if function is len and isinstance(sized := self.partial(node.args[0]), _Argument):
                return len(sized.kind)
            if isinstance(function, types.Number):
                function = function.cast_python_value
            elif function not in _PURE and not issubclass(function, np.generic):
                raise _Unknown
            return function(*map(self.known if function is np.dtype else self.data, node.args))
        raise _Unknown


def _as_global(value: Any) -> Any:
    """`value` in a form that Numba can type, or `_Unknown` if the expression is better left as it is."""
    if isinstance(value, np.dtype) or is_static(value):
        return value if callable(value) else Frozen(value)
    if value is None or isinstance(value, int | float | str | np.number):
        return value
    if type(value) is tuple and value and all(type(item) is int for item in value):
        return value
    raise _Unknown


def fold_constants(state: Any) -> None:
    """Replace constant expressions by their values, and drop the branches that cannot be taken."""
    blocks = state.func_ir.blocks
    pruned = True
    while pruned:  # a dropped branch can leave a variable with one definition, and so constant
        evaluator, pruned = _Evaluator(state), False
        for block in blocks.values():
            for position, statement in enumerate(block.body):
                try:
                    if isinstance(statement, ir.branch_types):
                        taken = statement.truebr if evaluator.data(statement.cond) else statement.falsebr
                        block.body[position], pruned = ir.Jump(taken, statement.loc), True
                    elif isinstance(statement, ir.assign_types) and not isinstance(
                        statement.value, ir.arg_types + ir.const_types
                    ):
                        value = _as_global(evaluator.known(statement.value))
                        statement.value = ir.Global("constant", value, statement.loc)
                except _Unknown:
                    pass
        for label in ir_utils.compute_cfg_from_blocks(blocks).dead_nodes():
            del blocks[label]
    _drop_unused_constants(blocks)
    state.func_ir._definitions = ir_utils.build_definitions(blocks)


def _drop_unused_constants(blocks: dict[int, Any]) -> None:
    """Each step of a folded expression leaves one behind, which every later pass would have to look at."""
    kinds = ir.const_types + ir.global_types + ir.freevar_types

    def is_constant(statement: Any) -> bool:
        is_known = isinstance(statement, ir.assign_types) and isinstance(statement.value, kinds)
        return is_known and statement.value.value is not ir.UNDEFINED

    others = (each for block in blocks.values() for each in block.body if not is_constant(each))
    used = {variable.name for statement in others for variable in statement.list_vars()}
    for block in blocks.values():
        block.body = [each for each in block.body if not is_constant(each) or each.target.name in used]


@register_rewrite("before-inference")
class _FreezeArguments(Rewrite):
    """Hands a builtin's constant parameters over as Python values, in plain `cuda.jit` kernels too."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.evaluator = _Evaluator(state)
        self.done: set[int] = set()

    def match(self, func_ir: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        self.block = block
        self.calls: list[tuple[Any, Any]] = []
        for statement in block.find_insts(ir.assign_types):
            call = statement.value
            if isinstance(call, ir.expr_types) and call.op == "call" and id(call) not in self.done:
                try:
                    function = self.evaluator.known(call.func)
                except _Unknown:
                    continue
                if (declaration := declaration_of(function)) and declaration.constants:
                    self.calls.append((statement, function))
        return bool(self.calls)

    def apply(self) -> Any:
        for statement, function in self.calls:
            call, names = statement.value, list(inspect.signature(function).parameters)
            constants = function._declaration.constants
            self.done.add(id(call))
            call.args = [
                self.freeze(statement, variable) if name in constants else variable
                for name, variable in zip(names + [""] * len(call.args), call.args, strict=False)
            ]
            call.kws = [
                (name, self.freeze(statement, variable) if name in constants else variable)
                for name, variable in call.kws
            ]
        return self.block

    def freeze(self, statement: Any, variable: Any) -> Any:
        try:
            value = ir.Global("constant", Frozen(self.evaluator.known(variable)), statement.loc)
        except _Unknown:
            return variable
        frozen = self.block.scope.redefine("$frozen", statement.loc)
        position = next(i for i, other in enumerate(self.block.body) if other is statement)
        self.block.body.insert(position, ir.Assign(value, frozen, statement.loc))
        self.state.func_ir._definitions[frozen.name] = [value]
        return frozen
