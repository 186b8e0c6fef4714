"""The variants of shaders/bench."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = (
    Variant("plain_read", "bench/plain_read.comp"),
    Variant("matrix_units", "bench/matrix_units.comp", target="vulkan1.3"),
)
