"""Compiled code on disk.

An entry is a checksum, a line of JSON and machine code, so loading one runs nothing. Writers rename a
finished file into place, so readers and other writers never see half of one. An entry that is missing,
damaged or unwritable only costs a compilation. So does one that another user could have written, since its
code would run with this user's rights.
"""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from .freezing import IN_THIS_PROCESS

Entry = tuple[dict[str, Any], bytes]


def cache_folder() -> Path:
    if chosen := os.environ.get("NUMBA_KERNELS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numba_kernels"


def _sources() -> list[tuple[str, int]]:
    """Our own files, each with the time of its last change."""
    found = []
    for folder, _, names in os.walk(Path(__file__).parents[1]):
        paths = [os.path.join(folder, name) for name in names if name.endswith(".py")]
        found += [(path, os.stat(path).st_mtime_ns) for path in paths]
    return sorted(found)


_AS_IMPORTED = _sources()


@cache
def _environment() -> str:
    """Our own source, since a kernel inlines much of it, and the versions of what compiles it."""
    digest = hashlib.sha256()
    for path, _ in _AS_IMPORTED:
        digest.update(Path(path).read_bytes())
    modules = llvmlite, numba, sys.modules.get("numba_cuda"), np
    versions = [module and module.__version__ for module in modules]
    return repr((digest.hexdigest(), sys.version_info[:2], versions))


def cached(name: str, key: Any, make: Callable[[], Entry]) -> Entry:
    """The entry for `key`: read from disk, or else made and stored.

    Nothing is stored that speaks of this process's addresses. Nor is anything after an edit to the library,
    since the source on disk may then not be the one that is running.
    """
    if IN_THIS_PROCESS in repr(key) or _sources() != _AS_IMPORTED:
        return make()
    digest = hashlib.sha256(repr((_environment(), key)).encode()).digest()
    path = cache_folder() / f"{name}-{digest.hex()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = _read_if_private(path)
        if stored[:32] == hashlib.sha256(digest + stored[32:]).digest():
            header, _, code = stored[32:].partition(b"\n")
            return json.loads(header), code
    facts, code = make()
    if facts.get("has_addresses"):
        return facts, code
    body = json.dumps(facts).encode() + b"\n" + code
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(digest + body).digest() + body)
    return facts, code


def _read_if_private(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        is_shared = os.name == "posix" and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022)
        return b"" if is_shared else file.read()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
