"""The variants of shaders/ops/linear."""

from vkattn.compiler.variant import Variant

_ON_ANY_DEVICE = ("repack", "restore_q5_k", "matvec", "tiled", "to_half", "sum")
_ON_MATRIX_UNITS = ("coopmat_direct", "coopmat_matvec", "coopmat_shared")

VARIANTS: tuple[Variant, ...] = (
    *(Variant(f"linear_{name}", f"ops/linear/linear_{name}.comp") for name in _ON_ANY_DEVICE),
    Variant("linear_matvec.subgroups", "ops/linear/linear_matvec.comp", {"SUBGROUPS": 1}),
    *(Variant(f"linear_{name}", f"ops/linear/linear_{name}.comp", target="vulkan1.3") for name in _ON_MATRIX_UNITS),
)
