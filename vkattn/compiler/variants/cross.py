"""The variants of shaders/cross."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
