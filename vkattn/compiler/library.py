"""Loads the bundled SPIR-V. It needs no compiler."""

import functools
from pathlib import Path

from vkattn.compiler.module import Module
from vkattn.compiler.reflection import reflect
from vkattn.errors import ShaderCompileError

_PACKAGE = Path(__file__).resolve().parent.parent
SPIRV_DIR = _PACKAGE / "spirv"
# A wheel holds the sources inside the package, and a checkout beside it.
SHADER_DIR = (_PACKAGE if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parent) / "shaders"


@functools.cache
def load_module(name: str) -> Module:
    """The compiled variant `name`."""
    for group in SPIRV_DIR.glob("*"):
        path = group / f"{name}.spv"
        if path.is_file():
            return reflect(name, path.read_bytes())
    raise ShaderCompileError(f"there is no compiled shader {name} in {SPIRV_DIR}; run `vkattn compile`")
