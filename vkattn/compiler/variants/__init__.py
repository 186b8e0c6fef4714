"""The table of variants. Each group has a folder of its own in shaders/ and in spirv/."""

from collections.abc import Mapping

from vkattn.compiler.variant import Variant
from vkattn.compiler.variants import cross, fused, quant, staged

GROUPS: Mapping[str, tuple[Variant, ...]] = {
    "fused": fused.VARIANTS,
    "staged": staged.VARIANTS,
    "cross": cross.VARIANTS,
    "quant": quant.VARIANTS,
}
