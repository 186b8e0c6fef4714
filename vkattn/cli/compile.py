"""`vkattn compile`."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from vkattn.cli.shader_catalog import GROUPS
from vkattn.cli.shader_selection import Selection, is_file, path_of, precisions_of
from vkattn.compiler.build import build, write_whole
from vkattn.compiler.bundle import Bundle
from vkattn.compiler.library import SHADER_DIR, SPIRV_DIR
from vkattn.compiler.module import Module
from vkattn.compiler.sources import read_spirv
from vkattn.compiler.spirv import reading
from vkattn.compiler.toolchain import Toolchain
from vkattn.compiler.user_module import interfaces
from vkattn.compiler.variant import PATHS, PRECISIONS, Variant
from vkattn.errors import InvalidArgumentError, ShaderCompileError

_Words = list[str] | None


def compile_shaders(
    shaders: Annotated[
        _Words,
        Argument(metavar="[SHADER]...", help="Groups, kernels, variants, .comp files, or .spv files to reflect."),
    ] = None,
    list_only: Annotated[bool, Option("--list", help="List the bundled variants.")] = False,
    path: Annotated[str | None, Option(help=f"One of {', '.join(PATHS)}.")] = None,
    precision: Annotated[str | None, Option(help=f"One of {', '.join(PRECISIONS)}.")] = None,
    define: Annotated[_Words, Option("-D", "--define", metavar="NAME[=VALUE]", help="Define a macro.")] = None,
    include: Annotated[
        list[Path] | None,
        Option("-I", "--include", metavar="DIR", exists=True, file_okay=False, help="Look here for includes."),
    ] = None,
    spec: Annotated[_Words, Option(metavar="NAME=VALUE", help="Bake a specialization constant in.")] = None,
    target_env: Annotated[str | None, Option(help="Such as vulkan1.3.", show_default="vulkan1.1")] = None,
    optimize: Annotated[bool, Option(help="Run spirv-opt.")] = True,
    output: Annotated[str | None, Option("-o", "--output", help="A file, or a folder for several shaders.")] = None,
    reflect: Annotated[bool, Option("--reflect", help="Print the interface as JSON.")] = False,
    check: Annotated[bool, Option("--check", help="Write nothing, and fail if the SPIR-V is stale.")] = False,
    force: Annotated[bool, Option("--force", help="Rebuild bundled SPIR-V even if it is fresh.")] = False,
) -> None:
    """Compile GLSL compute shaders to SPIR-V.

    Bundled names alone refresh the package's own SPIR-V. Anything else is written to -o, or to the current folder.
    """
    names: Sequence[str | None] = shaders or [None]
    selection = Selection(path, precision)
    is_custom = bool(define or include or spec or target_env or not optimize or any(map(is_file, shaders or ())))
    if list_only or not (is_custom or output is not None or reflect):
        variants = _distinct([variant for name in names for variant in selection.every(name)])
        if list_only:
            _list(variants)
        else:
            _maintain(variants, check=check, force=force)
        return

    defines, baked = _assignments("-D", define, default="1"), _assignments("--spec", spec)
    variants = [
        dataclasses.replace(
            variant,
            defines={**variant.defines, **defines},
            target=target_env or variant.target,
            optimize=optimize and variant.optimize,
        )
        for name in names
        for variant in ([selection.of_file(name)] if name and is_file(name) else selection.plainest(name))
    ]
    variants = _distinct(variants)
    targets = [] if reflect and output is None and not check else _targets(variants, output)
    finished = {name: code for name in shaders or () if is_file(name) and (code := read_spirv(Path(name))) is not None}
    if finished and (targets or define or include or spec or target_env or path or precision or not optimize):
        raise InvalidArgumentError(f"{next(iter(finished))} is compiled already; it takes only --reflect")
    codes_by_source = {selection.of_file(name).source: code for name, code in finished.items()}
    folders = [folder.resolve() for folder in include or ()]

    def compiled(variant: Variant) -> bytes:
        if variant.source in codes_by_source:
            return codes_by_source[variant.source]
        constants = selection.constants(variant) | baked
        bundled = None if is_custom or constants or targets else _bundled_code(variant)
        return bundled or build(Toolchain.find(), variant, SHADER_DIR, folders, constants)

    codes = list(map(compiled, variants))  # all of them before any is written, so that an error leaves no output
    modules = [each for v, code in zip(variants, codes, strict=True) if reflect for each in interfaces(v.name, code)]
    found = list(map(_interface, modules))
    _deliver(dict(zip(targets, codes, strict=False)), check=check)
    if reflect:
        print(json.dumps(found[0] if len(found) == 1 else found, indent=2))


def _distinct(variants: Sequence[Variant]) -> list[Variant]:
    return list({(variant.name, variant.source): variant for variant in variants}.values())


def _assignments(option: str, words: _Words, default: str | None = None) -> dict[str, str]:
    values = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*(\(.*\))?", name) or (not equals and default is None):
            raise InvalidArgumentError(f"{option} {word}: write it as {option} NAME=VALUE")
        values[name] = value if equals or default is None else default
    return values


def _list(variants: Sequence[Variant]) -> None:
    rows = [("VARIANT", "PATH", "PRECISION", "SOURCE")]
    rows += [(v.name, path_of(v), ",".join(precisions_of(v)) or "-", v.source) for v in variants]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _bundles(variants: Sequence[Variant]) -> list[tuple[Bundle, list[Variant]]]:
    """The bundles that hold any of `variants`, each with those that it holds."""
    return [
        (Bundle(members, SHADER_DIR, SPIRV_DIR / group), chosen)
        for group, members in GROUPS.items()
        if (chosen := [variant for variant in members if variant in variants])
    ]


def _bundled_code(variant: Variant) -> bytes | None:
    [(bundle, _)] = _bundles([variant])
    return None if bundle.stale([variant]) else bundle.path(variant.name).read_bytes()


def _maintain(variants: Sequence[Variant], *, check: bool, force: bool) -> None:
    """Bring the package's own SPIR-V up to date, or only check it."""
    bundles = _bundles(variants)
    if check:
        stale = [variant.name for bundle, chosen in bundles for variant in bundle.stale(chosen)]
        stale += [f"{name} (no longer a variant)" for bundle, _ in bundles for name in bundle.orphans()]
        _refuse_stale(stale, "run `vkattn compile`")
    else:
        for bundle, chosen in bundles:
            for orphan in bundle.orphans():
                bundle.remove(orphan)
                _say(f"removed {orphan}")
            if wanted := chosen if force else bundle.stale(chosen):
                for variant in bundle.rebuild(wanted, Toolchain.find()):
                    _say(f"compiled {variant.name} ({bundle.path(variant.name).stat().st_size:,} bytes)")
    _say(f"{len(variants)} up to date in {SPIRV_DIR}")


def _targets(variants: Sequence[Variant], output: str | None) -> list[Path]:
    if output and not (output.endswith(("/", os.sep)) or Path(output).is_dir()):
        if len(variants) == 1:
            if Path(output).resolve() == (SHADER_DIR / variants[0].source).resolve():
                raise InvalidArgumentError(f"-o {output} is the source itself; name another file")
            return [Path(output)]
        if output.endswith(".spv"):
            matches = ", ".join(variant.name for variant in variants)
            raise InvalidArgumentError(f"-o {output} is one file; give a folder, or name one of {matches}")
    targets = [Path(output or ".", f"{variant.name}.spv") for variant in variants]
    for target in targets:
        if targets.count(target) > 1:
            raise InvalidArgumentError(f"two shaders would be written to {target}; compile them one at a time")
    return targets


def _deliver(files: Mapping[Path, bytes], *, check: bool) -> None:
    if check:
        stale = [str(path) for path, code in files.items() if not path.is_file() or path.read_bytes() != code]
        _refuse_stale(stale, "run the same command without --check")
        return
    for path, code in files.items():
        write_whole(path, code)
        _say(f"wrote {path} ({len(code):,} bytes)")


def _refuse_stale(stale: Sequence[str], remedy: str) -> None:
    if stale:
        raise ShaderCompileError(f"stale SPIR-V: {', '.join(stale)}; {remedy}")


def _interface(module: Module) -> dict[str, Any]:
    constants = [dataclasses.asdict(constant) for constant in module.constants.values()]
    with reading(module.name):
        sizes = {"workgroup_size": module.workgroup_size({}), "shared_bytes": module.shared_bytes({})}
    return {
        "name": module.name,
        **sizes,
        "bindings": [dataclasses.asdict(binding) for binding in module.bindings],
        # JSON has no infinity.
        "constants": [c if math.isfinite(c["default"]) else c | {"default": str(c["default"])} for c in constants],
        "push_constants": [dataclasses.asdict(member) for member in module.push_constants],
        "features": sorted(module.features),
    }


def _say(message: str) -> None:
    """On standard error, which keeps standard output for --list and --reflect."""
    typer.echo(message, err=True)
