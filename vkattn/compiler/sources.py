"""Reads GLSL files and follows their includes, without a compiler."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vkattn.errors import ShaderCompileError

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def read_sources(source: Path, include_dirs: Sequence[Path]) -> dict[Path, bytes]:
    """The text of `source` and of all that it may include, by absolute path, with plain line ends and no BOM.

    Includes count whether or not an #if skips them. Those that are missing are left for the compiler to report.
    """
    texts: dict[Path, bytes] = {}
    pending = [source]
    while pending:
        path = Path(os.path.abspath(pending.pop()))
        if path not in texts:
            texts[path] = _read(path)
            for name in _INCLUDE.findall(texts[path]):
                candidates = (folder / os.fsdecode(name) for folder in (path.parent, *include_dirs))
                pending += [candidate for candidate in candidates if candidate.is_file()][:1]
    return texts


def _read(path: Path) -> bytes:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise ShaderCompileError(f"cannot read {path}: {error.strerror}") from error
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return re.sub(rb"\r\n?", b"\n", text.removeprefix(codecs.BOM_UTF8))
