"""The variants of shaders/runtime."""

from vkattn.compiler.variant import Variant

VARIANTS = (Variant("move_words", "runtime/move_words.comp"),)
