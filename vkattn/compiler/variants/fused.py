"""The variants of shaders/fused."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
