"""The variants of shaders/runtime."""

from vkattn.compiler.variant import Variant

VARIANTS = (
    Variant("move_words", "runtime/move_words.comp"),
    *(
        Variant(f"move_texels{bits}", "runtime/move_texels.comp", {"BITS": bits, "FORMAT": f"rgba{bits}ui"})
        for bits in (8, 16, 32)
    ),
)
