"""The variants of shaders/ops/cache."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = (
    Variant("append", "ops/cache/append.comp"),
    Variant("append_rotary", "ops/cache/append_rotary.comp"),
    Variant("extend", "ops/cache/extend.comp"),
    Variant("key_reference", "ops/cache/key_reference.comp"),
    Variant("write_pages", "ops/cache/write_pages.comp"),
)
