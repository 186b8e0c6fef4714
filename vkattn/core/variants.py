"""The variants of shaders/core."""

import itertools

from vkattn.compiler.variant import Variant


def image_copy_variant(is_float: bool, bits: int, channels: int, axes: int) -> Variant:
    texel = f"{'rgba'[:channels]}{bits}{'f' if is_float else 'ui'}"
    image = f"{'' if is_float else 'u'}image{axes}D"
    defines = {"IS_FLOAT": int(is_float), "BITS": bits, "CHANNELS": channels, "AXES": axes}
    name = f"image_copy.{texel}.{'image' if axes == 3 else 'storage_image'}"
    return Variant(name, "core/image_copy.comp", {**defines, "TEXEL": texel, "IMAGE": image})


VARIANTS: tuple[Variant, ...] = (
    *itertools.starmap(image_copy_variant, itertools.product((True, False), (32, 16), (1, 4), (2, 3))),
    Variant("elementwise", "core/elementwise.comp"),
    Variant("copy", "core/elementwise.comp", {"ARRAYS": 1}),
    Variant("matrix_order.fp16", "core/matrix_order.comp", target="vulkan1.3"),
    Variant("matrix_order.bf16", "core/matrix_order.comp", {"BF16": 1}, target="vulkan1.3"),
)
