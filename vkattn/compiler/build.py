"""Takes one variant from GLSL to validated SPIR-V."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from vkattn.compiler import rewrite
from vkattn.compiler.sources import read_sources
from vkattn.compiler.toolchain import Toolchain
from vkattn.compiler.variant import Variant
from vkattn.errors import ShaderCompileError


def build(
    toolchain: Toolchain,
    variant: Variant,
    shader_dir: Path,
    include_dirs: Sequence[Path] = (),
    baked: Mapping[str, str] | None = None,
) -> bytes:
    """The variant's SPIR-V: the same bytes on any machine with the same tools.

    `baked` fixes specialization constants by name, with values spelled as on a command line.
    """
    try:
        folders = [*include_dirs, shader_dir / "include"]
        code = toolchain.compile(
            read_sources(shader_dir / variant.source, folders), variant.defines, folders, variant.target
        )
        baked = {name: str(value) for name, value in variant.baked.items()} | dict(baked or {})
        code = rewrite.bake(code, baked)
        if variant.optimize:
            code = rewrite.mark_outlined(code, variant.outlined, True)
            code = rewrite.declare_extensions(code, variant.hidden_extensions, False)
            code = toolchain.optimize(
                code, variant.target, fold_constants=bool(baked), is_valid=not variant.hidden_extensions
            )
            code = rewrite.declare_extensions(code, variant.hidden_extensions, True)
            code = rewrite.mark_outlined(code, variant.outlined, False)  # the driver is to inline them
        if variant.baked:
            code = rewrite.without_id_gaps(code)
        code = rewrite.strip(code, keep_block_names=variant.keep_block_names)
        toolchain.validate(code, variant.target)
    except ShaderCompileError as error:
        raise ShaderCompileError(f"{variant.name}: {error}") from None
    return code


def write_whole(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that nobody ever reads part of it."""
    try:
        if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
            path.write_bytes(data)
            return
        path = path.resolve()
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShaderCompileError(f"cannot write {path}: {error.strerror}") from error
