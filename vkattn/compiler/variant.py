"""One row of the table of variants."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The macros that shaders/include/access.glsl and precision.glsl read. The first of each is the default.
PATHS = {"buffer": (), "image": ("PATH_IMAGE",), "storage_image": ("PATH_STORAGE_IMAGE",)}
PRECISIONS = {
    "fp32": (),
    "fp16": ("PRECISION_FP16_STORAGE",),  # short for fp16_storage
    "fp16_packed": ("PRECISION_FP16_PACKED",),
    "fp16_storage": ("PRECISION_FP16_STORAGE",),
    "fp16_packed_arithmetic": ("PRECISION_FP16_PACKED", "PRECISION_FP16_ARITHMETIC"),
    "fp16_storage_arithmetic": ("PRECISION_FP16_STORAGE", "PRECISION_FP16_ARITHMETIC"),
}


@dataclass(frozen=True)
class Variant:
    """One way to compile a source file. Prefer a specialization constant to another variant."""

    name: str  # the kernel, then what sets this variant apart: "qk_cross_pack1to4.fp16_packed.image"
    source: str  # relative to shaders/
    defines: Mapping[str, str | int] = field(default_factory=dict)
    target: str = "vulkan1.1"  # what every driver, and Kompute, accepts
    optimize: bool = True  # turn off where spirv-opt mishandles the shader
    # Functions that spirv-opt must not inline, so that a driver can fold their constants once, and not at every call.
    outlined: tuple[str, ...] = ()
    # Extensions that spirv-opt is not told of. It skips most passes if it sees one that they are not yet cleared for.
    hidden_extensions: tuple[str, ...] = ()
    baked: Mapping[str, int] = field(default_factory=dict)  # specialization constants that it has fixed
    precision_is_constant: bool = False  # it is fp32 or fp16 by its specialization constants named *format
    keep_block_names: bool = False  # a user may bind by them

    @property
    def kernel(self) -> str:
        return self.name.partition(".")[0]

    @property
    def tags(self) -> list[str]:
        return self.name.split(".")[1:]
