"""The variants of shaders/quant."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = ()
