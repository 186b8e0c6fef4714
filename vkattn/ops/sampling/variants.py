"""The variants of shaders/ops/sampling."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = tuple(
    Variant(name, f"ops/sampling/{name}.comp")
    for name in ("sample_summarize", "sample_cutoff", "sample_draw", "sample_pick")
)
