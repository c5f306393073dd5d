"""What a function's code says and reads. Each cached kernel needs this, so it does without the slow `dis`."""

import hashlib
import sys
from collections.abc import Iterator
from dis import EXTENDED_ARG, opmap
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

_CACHE, _LOAD_GLOBAL, _LOAD_NAME = opmap["CACHE"], opmap["LOAD_GLOBAL"], opmap["LOAD_NAME"]
# The instructions that read an attribute, each with the number of flags in the low bits of its argument.
if sys.version_info >= (3, 12):
    _ATTRIBUTE_FLAGS = {opmap["LOAD_ATTR"]: 1, opmap["LOAD_SUPER_ATTR"]: 2}
else:
    _ATTRIBUTE_FLAGS = {opmap["LOAD_ATTR"]: 0, opmap["LOAD_METHOD"]: 0}


class Reads(NamedTuple):
    """These include what the functions within the code read."""

    paths: tuple[tuple[str, ...], ...]  # each a global, and the attributes that are read straight from it
    attributes: frozenset[str]  # of whatever object, and any string that `getattr` may be given
    imports: bool


def _instructions(code: CodeType) -> Iterator[tuple[int, int]]:
    high = 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == EXTENDED_ARG:
            high = (high | low) << 8
        elif operation != _CACHE:
            yield operation, high | low
            high = 0


def _strings(constant: Any) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [string for item in constant for string in _strings(item)]
    return [constant] if isinstance(constant, str) else []


@cache
def reads_of(code: CodeType) -> Reads:
    paths: list[list[str]] = []
    attributes, imports = set(_strings(code.co_consts)), False
    path: list[str] = []
    for operation, argument in _instructions(code):
        if operation in _ATTRIBUTE_FLAGS:
            attributes.add(name := code.co_names[argument >> _ATTRIBUTE_FLAGS[operation]])
            path.append(name)
        elif operation in (_LOAD_GLOBAL, _LOAD_NAME):
            paths.append(path := [code.co_names[argument >> (operation == _LOAD_GLOBAL)]])
        else:
            path, imports = [], imports or operation == opmap["IMPORT_NAME"]
    inner = [reads_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Reads(
        tuple(sorted(set(map(tuple, paths)).union(*(each.paths for each in inner)))),
        frozenset(attributes.union(*(each.attributes for each in inner))),
        imports or any(each.imports for each in inner),
    )


def _exactly(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return [digest_of(constant)]
    if isinstance(constant, frozenset):  # whose order differs between processes
        return ["set", sorted(repr(_exactly(item)) for item in constant)]
    return tuple(map(_exactly, constant)) if isinstance(constant, tuple) else constant


@cache
def digest_of(code: CodeType) -> str:
    """Of all that decides what the code does. Its name, file and lines do not count."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, code.co_exceptiontable, counts, names, _exactly(code.co_consts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
