"""The table of variants. Each group has a folder of its own in shaders/ and in spirv/."""

from collections.abc import Mapping

from vkattn.compiler.variant import Variant
from vkattn.compiler.variants import bench, cross, fused, ported, quant, runtime, staged

GROUPS: Mapping[str, tuple[Variant, ...]] = {
    "fused": fused.VARIANTS,
    "staged": staged.VARIANTS,
    "cross": cross.VARIANTS,
    "quant": quant.VARIANTS,
    "ported": ported.VARIANTS,
    "bench": bench.VARIANTS,
    "runtime": runtime.VARIANTS,
}
