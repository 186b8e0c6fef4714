"""Reads shader files and follows their includes, without a compiler."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vkattn.compiler.spirv import is_spirv, little_endian
from vkattn.errors import ShaderCompileError

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def read_sources(source: Path, include_dirs: Sequence[Path], text: bytes | None = None) -> dict[Path, bytes]:
    """The text of `source`, then of all that it may include, by absolute path, with plain line ends and no BOM.

    Includes count whether or not an #if skips them. Those that are missing are left for the compiler to report.
    `text` stands for the contents of `source`.
    """
    texts: dict[Path, bytes] = {}
    pending = [source]
    while pending:
        path = Path(os.path.abspath(pending.pop()))
        if path not in texts:
            texts[path] = _cleaned(_read(path) if texts or text is None else text)
            for name in _INCLUDE.findall(texts[path]):
                candidates = (folder / os.fsdecode(name) for folder in (path.parent, *include_dirs))
                pending += [candidate for candidate in candidates if candidate.is_file()][:1]
    return texts


def read_spirv(path: Path) -> bytes | None:
    """The file's contents if it is SPIR-V, or is named as if it were. None for a source."""
    code = _read(path)
    return little_endian(code) if is_spirv(code) or path.suffix.lower() == ".spv" else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ShaderCompileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _cleaned(text: bytes) -> bytes:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return re.sub(rb"\r\n?", b"\n", text.removeprefix(codecs.BOM_UTF8))
