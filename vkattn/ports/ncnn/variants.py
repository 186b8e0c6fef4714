"""The variants of shaders/ports/ncnn."""

from vkattn.compiler.variant import Variant

# By the packing of the input, then of the output.
SUFFIXES = {(1, 1): "", (1, 4): "_pack1to4", (4, 1): "_pack4to1", (4, 4): "_pack4"}

# The switches of shaders/include/precision.glsl.
PRECISIONS: dict[str, dict[str, int]] = {
    "fp32": {},
    "fp16_packed": {"PRECISION_FP16_PACKED": 1},
    "fp16_storage": {"PRECISION_FP16_STORAGE": 1},
    "fp16_packed_arithmetic": {"PRECISION_FP16_PACKED": 1, "PRECISION_FP16_ARITHMETIC": 1},
    "fp16_storage_arithmetic": {"PRECISION_FP16_STORAGE": 1, "PRECISION_FP16_ARITHMETIC": 1},
}

# The switches of shaders/include/access.glsl.
_PATHS: dict[str, dict[str, int]] = {
    "buffer": {},
    "image": {"PATH_IMAGE": 1},
    "storage_image": {"PATH_STORAGE_IMAGE": 1},
}

# For each packing, the mode that stores it as fp16 and asks the least of the device.
HALF_PRECISIONS = {1: "fp16_storage", 4: "fp16_packed"}


def _on_each_path(kernel: str, source: str, precision: str, **defines: int) -> list[Variant]:
    return [
        Variant(f"{kernel}.{precision}.{path}", f"ports/ncnn/{source}.comp", defines | PRECISIONS[precision] | switches)
        for path, switches in _PATHS.items()
    ]


def _variants() -> tuple[Variant, ...]:
    variants = [Variant("cross_project", "ports/ncnn/cross_project.comp")]
    for source in ("qk_cross", "qkv_cross"):
        for (from_pack, to_pack), suffix in SUFFIXES.items():
            for precision in PRECISIONS:
                variants += _on_each_path(source + suffix, source, precision, FROM_PACK=from_pack, TO_PACK=to_pack)
    for kernel, source in (("qk_cross_pack1to4", "qk_cross_blocked"), ("qkv_cross_pack4", "qkv_cross_blocked")):
        variants += _on_each_path(f"{kernel}.blocked", source, "fp32")
    for pack, half in HALF_PRECISIONS.items():
        variants += _on_each_path(f"cross_softmax{pack}", "cross_softmax", "fp32", TO_PACK=pack)
        for precision in ("fp32", half):
            variants += _on_each_path(f"cross_pack{pack}", "cross_repack", precision, TO_PACK=pack)
            variants += _on_each_path(f"cross_unpack{pack}", "cross_repack", precision, TO_PACK=pack, UNPACK=1)
    return tuple(variants)


VARIANTS = _variants()
