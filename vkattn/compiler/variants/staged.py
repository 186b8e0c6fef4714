"""The variants of shaders/staged."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
