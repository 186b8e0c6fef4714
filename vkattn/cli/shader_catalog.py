"""The bundled variants, gathered from each folder's `variants.py`."""

from collections.abc import Mapping, Sequence

from vkattn.compiler.variant import Variant
from vkattn.discovery import modules_named

# A group is one folder of shaders/, and has a folder of the same name in spirv/.
GROUPS: Mapping[str, Sequence[Variant]] = {name: module.VARIANTS for name, module in modules_named("variants").items()}

_DENSE_MASK = [variant for variant in GROUPS["attention"] if variant.name == "dense_mask"]
_FUSED_ATTENTION = [variant for variant in GROUPS["attention"] if variant not in _DENSE_MASK]

# Released names for sets of variants, which `vkattn compile` takes wherever it takes a group.
GROUP_ALIASES: Mapping[str, Sequence[Variant]] = {
    "fused": (*_FUSED_ATTENTION, *GROUPS["cache"], *GROUPS["core"]),
    "staged": (*GROUPS["mnn"], *_DENSE_MASK),
    "cross": GROUPS["ncnn"],
    "quant": GROUPS["linear"],
    "ported": GROUPS["ggml"],
}
