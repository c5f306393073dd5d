"""From bytecode to Numba's intermediate form, once for each function and not for each set of types."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from numba.cuda import compiler
from numba.cuda.core import bytecode, ir, transforms

_STATEMENTS = ir.Assign, ir.SetItem, ir.Branch, ir.Jump, ir.Return
_EXPANDED = "reduce", "literal_unroll", "print"  # functions that a pass writes out
_OPERATIONS = {"binop", "inplace_binop", "unary", "call", "cast", "getattr", "getitem", "static_getitem"}
_OPERATIONS |= {"build_tuple", "exhaust_iter", "getiter", "iternext", "pair_first", "pair_second", "undef"}


def _is_simple(statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return isinstance(statement, _STATEMENTS)
    value = statement.value
    if isinstance(value, ir.Expr):
        return value.op in _OPERATIONS and (value.op != "getattr" or value.attr not in _EXPANDED)
    if isinstance(value, ir.Global | ir.FreeVar):
        return not callable(value.value) or getattr(value.value, "__name__", "") not in _EXPANDED
    return isinstance(value, ir.Var | ir.Arg | ir.Const)


@cache
def _original(function: Callable[..., Any]) -> Any:
    identity = bytecode.FunctionIdentity.from_function(function)
    translated = compiler.CUDABytecodeInterpreter(identity).interpret(bytecode.ByteCode(identity))
    statements = (statement for block in translated.blocks.values() for statement in block.body)
    if not all(map(_is_simple, statements)):
        return None
    translated.blocks = transforms.canonicalize_cfg(translated.blocks)
    return translated


def simple_form(function: Callable[..., Any]) -> Any:
    """A new copy of the function's intermediate form, which passes may change.

    Gives None if it has more than arithmetic, calls, branches and loops: a closure, a list, a `raise`.
    """
    if (original := _original(function)) is None:
        return None
    old_scope = next(iter(original.blocks.values())).scope
    scope = ir.Scope(old_scope.parent, old_scope.loc)
    scope.redefined.update(old_scope.redefined)
    scope.var_redefinitions.update({name: set(names) for name, names in old_scope.var_redefinitions.items()})
    for name, variable in old_scope.localvars._con.items():
        scope.define(name, variable.loc)
    blocks, definitions = {}, defaultdict(list)
    for label, old_block in original.blocks.items():
        block = blocks[label] = ir.Block(scope, old_block.loc)
        block.body = [_copied(statement, scope) for statement in old_block.body]
        for assignment in block.find_insts(ir.Assign):
            definitions[assignment.target.name].append(assignment.value)
    identity = bytecode.FunctionIdentity.from_function(function)  # it numbers the symbol
    arguments = original.arg_count, original.arg_names
    return ir.FunctionIR(blocks, False, identity, original.loc, definitions, *arguments)


def _copied(node: Any, scope: Any) -> Any:
    kind = type(node)
    if kind is ir.Var:
        return scope.redefine(node.name, node.loc, rename=False)
    if kind is list or kind is tuple:
        return kind([_copied(item, scope) for item in node])
    if kind is ir.Expr:
        return ir.Expr(node.op, node.loc, **{name: _copied(x, scope) for name, x in node._kws.items()})
    if kind in _STATEMENTS:
        copy = object.__new__(kind)
        vars(copy).update({name: _copied(item, scope) for name, item in vars(node).items()})
        return copy
    return node
