"""Turns what a person types into variants: a group, a kernel, a variant or a file, on a path and in a precision."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vkattn.cli.shader_catalog import GROUP_ALIASES, GROUPS
from vkattn.compiler.library import load_module
from vkattn.compiler.variant import PATHS, PRECISIONS, Variant
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS
from vkattn.errors import InvalidArgumentError

_FORMATS = {"fp32": FORMATS[FLOAT32], "fp16": FORMATS[FLOAT16]}


def path_of(variant: Variant) -> str:
    return next((tag for tag in variant.tags if tag in PATHS), "buffer")


def precisions_of(variant: Variant) -> list[str]:
    """Those that it can be compiled in; none if it has no choice of precision."""
    if variant.precision_is_constant:
        return list(_FORMATS)
    return [tag for tag in variant.tags if tag.startswith(("fp", "bf16"))]


def all_variants() -> list[Variant]:
    return [variant for variants in GROUPS.values() for variant in variants]


def is_file(name: str) -> bool:
    """Whether `name` is the user's own source. A bundled name always means the bundled shader."""
    looks_like_one = name.endswith((".comp", ".glsl", ".spv")) or "/" in name
    return name not in _bundled_names() and (looks_like_one or Path(name).is_file())


@dataclass(frozen=True)
class Selection:
    path: str | None = None
    precision: str | None = None

    def every(self, name: str | None) -> list[Variant]:
        """The bundled variants that `name` covers; None covers all."""
        if name is not None and name not in _bundled_names():
            close = difflib.get_close_matches(name, _bundled_names(), n=1)
            hint = f"did you mean {close[0]}?" if close else "see `vkattn compile --list`"
            raise InvalidArgumentError(f"{name} is neither a bundled kernel nor a file; {hint}")
        named = _groups().get(name or "") or [v for v in all_variants() if name in (None, v.kernel, v.name)]
        chosen = list(filter(self._admits, named))
        if named and not chosen:
            precisions = _listed(precision for variant in named for precision in precisions_of(variant))
            raise InvalidArgumentError(
                f"{name or 'the bundle'} has no such variant. Its paths are {_listed(map(path_of, named))}, and "
                + (f"its precisions {precisions}" if precisions else "it takes no --precision; see its --reflect")
            )
        return chosen

    def plainest(self, name: str | None) -> list[Variant]:
        """As `every`, but a kernel's name stands for its first source, on fp32 buffers unless others are asked for."""
        chosen = self.every(name)
        if name is None or name in _groups():
            return chosen
        chosen = [variant for variant in chosen if variant.name == name] or chosen
        chosen = [variant for variant in chosen if variant.source == chosen[0].source]
        chosen = [variant for variant in chosen if path_of(variant) == "buffer"] or chosen
        return [variant for variant in chosen if "fp32" in precisions_of(variant)] or chosen

    def of_file(self, name: str) -> Variant:
        defines: dict[str, str | int] = {}
        for option, value, table in (("--path", self.path, PATHS), ("--precision", self.precision, PRECISIONS)):
            if value is not None and value not in table:
                raise InvalidArgumentError(f"{option} is {value!r}; use one of {', '.join(table)}")
            defines |= dict.fromkeys(table.get(value or "", ()), 1)
        source = Path(name)
        return Variant(source.stem, str(source.parent.resolve() / source.name), defines, keep_block_names=True)

    def constants(self, variant: Variant) -> dict[str, str]:
        """What to bake into a variant whose precision is not fixed by a macro."""
        if self.precision is None or not variant.precision_is_constant:
            return {}
        names = [name for name in load_module(variant.name).constants if name.endswith("format")]
        return dict.fromkeys(names, str(_FORMATS[self.precision]))

    def _admits(self, variant: Variant) -> bool:
        precisions = precisions_of(variant) or ["fp32"]
        precisions += ["fp16"] if "fp16_storage" in precisions else []
        return self.path in (None, path_of(variant)) and self.precision in (None, *precisions)


def _groups() -> dict[str, Sequence[Variant]]:
    return {**GROUPS, **GROUP_ALIASES}


def _bundled_names() -> set[str]:
    return {*_groups(), *(name for variant in all_variants() for name in (variant.kernel, variant.name))}


def _listed(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
