"""How much memory the host has."""

import functools
import os
import sys
from pathlib import Path


@functools.cache
def host_memory() -> int:
    """Bytes of physical memory, or a container's limit if that is lower."""
    if not hasattr(os, "sysconf"):
        # Windows commits memory when it is allocated, so NumPy refuses what is too large.
        return sys.maxsize
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return total


def describe_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
