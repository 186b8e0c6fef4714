"""Turns what a person types into variants: a group, a kernel, a variant or a file, on a path and in a precision."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vkattn.compiler.variant import Variant
from vkattn.compiler.variants import GROUPS
from vkattn.errors import InvalidArgumentError

# The macros that shaders/include/access.glsl and precision.glsl read. The first of each is the default.
PATHS = {"buffer": (), "image": ("PATH_IMAGE",), "storage_image": ("PATH_STORAGE_IMAGE",)}
PRECISIONS = {
    "fp32": (),
    "fp16": ("PRECISION_FP16_STORAGE",),
    "fp16_packed": ("PRECISION_FP16_PACKED",),
    "fp16_storage": ("PRECISION_FP16_STORAGE",),
    "fp16_packed_arithmetic": ("PRECISION_FP16_PACKED", "PRECISION_FP16_ARITHMETIC"),
    "fp16_storage_arithmetic": ("PRECISION_FP16_STORAGE", "PRECISION_FP16_ARITHMETIC"),
}


def path_of(variant: Variant) -> str:
    return next((tag for tag in variant.tags if tag in PATHS), "buffer")


def precision_of(variant: Variant) -> str:
    return next((tag for tag in variant.tags if tag.startswith(("fp", "bf16"))), "fp32")


def all_variants() -> list[Variant]:
    return [variant for variants in GROUPS.values() for variant in variants]


def is_file(name: str) -> bool:
    """Whether `name` is the user's own source. A bundled name always means the bundled shader."""
    return name not in _bundled_names() and (Path(name).is_file() or name.endswith((".comp", ".glsl")) or "/" in name)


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
        named = GROUPS.get(name or "") or [v for v in all_variants() if name in (None, v.kernel, v.name)]
        chosen = [v for v in named if self.path in (None, path_of(v)) and self.precision in (None, precision_of(v))]
        if named and not chosen:
            raise InvalidArgumentError(
                f"{name or 'the bundle'} has no such variant. Its paths are {_listed(map(path_of, named))} and its "
                f"precisions {_listed(map(precision_of, named))}; a format that is a constant is set with --spec"
            )
        return chosen

    def plainest(self, name: str | None) -> list[Variant]:
        """As `every`, but a kernel's name stands for its fp32 buffer variant, unless another is asked for."""
        chosen = self.every(name)
        if name is None or name in GROUPS:
            return chosen
        chosen = [variant for variant in chosen if variant.name == name] or chosen
        chosen = [variant for variant in chosen if path_of(variant) == "buffer"] or chosen
        return [variant for variant in chosen if precision_of(variant) == "fp32"] or chosen

    def of_file(self, name: str) -> Variant:
        defines: dict[str, str | int] = {}
        for option, value, table in (("--path", self.path, PATHS), ("--precision", self.precision, PRECISIONS)):
            if value is not None and value not in table:
                raise InvalidArgumentError(f"{option} is {value!r}; use one of {', '.join(table)}")
            defines |= dict.fromkeys(table.get(value or "", ()), 1)
        source = Path(name)
        return Variant(source.stem, str(source.parent.resolve() / source.name), defines)


def _bundled_names() -> set[str]:
    return {*GROUPS, *(name for variant in all_variants() for name in (variant.kernel, variant.name))}


def _listed(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
