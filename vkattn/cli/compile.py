"""`vkattn compile`."""

from typing import Annotated

import typer

from vkattn.compiler.bundle import Bundle
from vkattn.compiler.library import SHADER_DIR, SPIRV_DIR
from vkattn.compiler.toolchain import Toolchain
from vkattn.compiler.variants import GROUPS
from vkattn.errors import InvalidArgumentError


def compile_shaders(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Compile GLSL compute shaders to SPIR-V."""
    known = {key for group, variants in GROUPS.items() for v in variants for key in (group, v.kernel, v.name)}
    for name in set(names or ()) - known - GROUPS.keys():
        raise InvalidArgumentError(f"there is no kernel {name}")
    for group, variants in GROUPS.items():
        chosen = [v for v in variants if not names or {group, v.kernel, v.name} & set(names)]
        if names and not chosen and group not in names:
            continue
        bundle = Bundle(variants, SHADER_DIR, SPIRV_DIR / group)
        for orphan in bundle.orphans():
            bundle.remove(orphan)
            print(f"removed {orphan}")
        if stale := bundle.stale(chosen):
            for variant in bundle.rebuild(stale, Toolchain.find()):
                print(f"compiled {variant.name} ({bundle.path(variant.name).stat().st_size:,} bytes)")
