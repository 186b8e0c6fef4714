"""How much memory the host has left. Linux grants more than that, and kills the process once it is touched."""

import re
import sys
from pathlib import Path

from vkattn.errors import OutOfMemoryError

_CHECKED_FROM = 16 << 20  # asking takes longer than a smaller allocation does
_RESERVE = 128 << 20  # for the interpreter and the driver's compiler
_CGROUP_FILES = (  # folder, limit, usage, and the part of the usage that the kernel can reclaim
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _number(file: str, label: str = "") -> int | None:
    try:
        found = re.search(rf"^{label}:?\s*(\d+)( kB)?", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) * (1024 if found[2] else 1) if found else None


def available() -> int | None:
    """The least of what the machine, the container and the address-space limit have left; None where unknown."""
    if sys.platform != "linux":
        return None
    import resource

    room = [_number("/proc/meminfo", "MemAvailable")]
    for folder, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        limit, usage = _number(f"{folder}/{limit_file}"), _number(f"{folder}/{usage_file}")
        if limit is not None and usage is not None:
            room.append(limit - usage + (_number(f"{folder}/memory.stat", reclaimable) or 0))
    for kind, label in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        cap = resource.getrlimit(kind)[0]
        if cap != resource.RLIM_INFINITY:
            room.append(cap - (_number("/proc/self/status", label) or 0))
    return min((amount for amount in room if amount is not None), default=None)


def require(nbytes: int) -> None:
    """Raise `OutOfMemoryError` unless the host can hold `nbytes` more."""
    room = available() if nbytes >= _CHECKED_FROM else None
    if room is not None and nbytes > room - _RESERVE:
        raise OutOfMemoryError(
            f"{nbytes:,} bytes are needed, and the host has {max(room - _RESERVE, 0):,} left; "
            "use smaller inputs or drop tensors"
        )


def suffices_to_compile() -> bool:
    """Whether a compiler has room. Vulkan has no code for a shader that fails, so some drivers blame host memory."""
    try:
        require(_RESERVE)
    except OutOfMemoryError:
        return False
    return True
