"""The variants of shaders/ports/ggml."""

from vkattn.compiler.variant import Variant

_ON_BOTH_PATHS = ("transpose_8", "transpose_16", "transpose_32", "transpose_32_16", "gemm_noshuffle_q5_k_f32")
_HELPERS = ("noshuffle_repack", "noshuffle_normalize", "noshuffle_finish")

VARIANTS: tuple[Variant, ...] = (
    *(Variant(name, f"ports/ggml/{name}.comp") for name in _ON_BOTH_PATHS + _HELPERS),
    *(Variant(f"{name}.image", f"ports/ggml/{name}.comp", {"IMAGE": 1}) for name in _ON_BOTH_PATHS),
    # Kompute runs these in place of the above.
    *(
        Variant(f"{name}.storage_image", f"ports/ggml/{name}.comp", {"IMAGE": 1, "PATH_STORAGE_IMAGE": 1})
        for name in _ON_BOTH_PATHS
    ),
)
