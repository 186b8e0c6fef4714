"""Compiles a user's GLSL, and keeps the SPIR-V on disk under a hash of everything that the compiler is given."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from vkattn.compiler.toolchain import Toolchain
from vkattn.runtime import disk_cache

MOST_ENTRIES = 1024


def compiled(
    sources: Mapping[Path, bytes], defines: Mapping[str, str | int], include_dirs: Sequence[Path], target: str
) -> bytes:
    """Validated SPIR-V. Optimizing is left to the driver, so that every declaration and its name survives."""
    toolchain = Toolchain.find()
    inputs = [toolchain.identity, list(sources.items()), sorted(defines.items()), list(include_dirs), target]
    key = hashlib.sha256(ascii(inputs).encode()).digest()
    file = disk_cache.folder() / "shaders" / f"{key.hex()}.bin"
    code = disk_cache.read_checked(file, key)
    if code is None:
        code = toolchain.compile(sources, defines, include_dirs, target)
        toolchain.validate(code, target)
        if disk_cache.write_checked(file, key, code):
            _drop_oldest(file.parent)
    return code


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = list(folder.glob("*.bin"))
        if len(files) > MOST_ENTRIES:
            for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)[: len(files) - MOST_ENTRIES * 3 // 4]:
                file.unlink()
