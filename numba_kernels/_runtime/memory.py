"""How much memory there is, so that a size that cannot fit is refused at once."""

import os
import sys
from pathlib import Path

from . import driver

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory_of(device: int | None) -> int:
    """All the bytes of a GPU or, for None, of the host or the container that this process runs in."""
    if device is not None:
        return driver.device(device).memory_bytes
    limits = [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else sys.maxsize
    ]
    for path in filter(os.path.exists, _CONTAINER_LIMITS):
        if (text := Path(path).read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)
