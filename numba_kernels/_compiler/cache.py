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
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from .. import _dtypes
from .freezing import IN_THIS_PROCESS
from .notice import announced
from .reach import Reach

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
_COMPILER = os.path.dirname(__file__) + os.sep, _dtypes.__file__  # every entry depends on these


def _source_digest(modules: frozenset[str] | None) -> str | None:
    """Of the compiler and these modules of ours, or of the whole package.

    Gives None after an edit to one of them, since the source on disk may then not be the one that is running.
    """
    files = {getattr(sys.modules.get(name), "__file__", None) for name in modules or ()}
    chosen = [x for x in _AS_IMPORTED if modules is None or x[0] in files or x[0].startswith(_COMPILER)]
    if not files | {__file__} <= {path for path, _ in chosen}:
        return None
    digest = hashlib.sha256()
    for path, changed in chosen:
        try:
            digest.update(hashlib.sha256(Path(path).read_bytes()).digest())
            if os.stat(path).st_mtime_ns != changed:
                return None
        except OSError:
            return None
    return digest.hexdigest()


def _versions() -> list[Any]:
    modules = llvmlite, numba, sys.modules.get("numba_cuda"), np
    return [sys.version_info[:2], *(module and module.__version__ for module in modules)]


def cached(name: str, key: Any, make: Callable[[], Entry], reach: Reach | None = None) -> Entry:
    """The entry for `key`: read from disk, or else made and stored.

    It depends on the compiler's source, and on `reach` or else the whole package's source. Nothing is stored
    that speaks of this process's addresses.
    """

    def make_aloud() -> Entry:
        with announced(name):
            return make()

    description, modules = reach or ("", None)
    source = _source_digest(modules)
    identity = repr((source, _versions(), description, key))
    if source is None or IN_THIS_PROCESS in identity:
        return make_aloud()
    digest = hashlib.sha256(identity.encode()).digest()
    path = cache_folder() / f"{name}-{digest.hex()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = _read_if_private(path)
        if stored[:32] == hashlib.sha256(digest + stored[32:]).digest():
            header, _, code = stored[32:].partition(b"\n")
            return json.loads(header), code
    facts, code = make_aloud()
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
