"""Which attention kernels a device can run, and which of them `kernel="auto"` prefers."""

from collections.abc import Iterator

from vkattn.core.matrices import FragmentLayouts, matrix_shape
from vkattn.dtypes import BFLOAT16, FLOAT16, QUANTIZED, DType
from vkattn.ops.attention.plan import coopmat, portable, wide
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads
from vkattn.runtime.capabilities import Capabilities, MatrixShape

FUSED_ROUTES = ("coopmat", "portable", "decode")
ROUTES = (*FUSED_ROUTES, "staged", "cross", "cross_image")

_MOST_DECODE_QUERIES = 8
_MOST_DECODE_ROWS = 32  # past this, arithmetic outweighs the read of K and V
_MOST_COOPMAT_DIM = 256  # past this, `coopmat` spills its registers


def attention_kernels(capabilities: Capabilities) -> tuple[str, ...]:
    """The values of `kernel=` that the device takes, for at least one dtype."""
    lacking = {
        "coopmat": not any(has_matrices_for(capabilities, dtype, dtype) for dtype in (FLOAT16, BFLOAT16)),
        "cross_image": "storage_images" not in capabilities.features,
    }
    return tuple(route for route in ROUTES if not lacking.get(route))


def has_matrices_for(capabilities: Capabilities, q_dtype: DType, kv_dtype: DType) -> bool:
    """K and V become q's type on their way to the matrix units, so that must not cost them range or be finer."""
    convertible = kv_dtype in (q_dtype, *QUANTIZED) or q_dtype == BFLOAT16
    return convertible and matrix_shape(capabilities, q_dtype.name) is not None


def auto_routes(
    capabilities: Capabilities, queries: int, group: int, widest: int, q_dtype: DType, kv_dtype: DType
) -> list[str]:
    """The routes worth trying, best first. The last runs everywhere. `widest` is the larger of D and Dv.

    "wide" is no value of `kernel=`: it is the one form of `decode` that also suits many rows.
    """
    on_matrices = capabilities.matrices_pay_in_attention and has_matrices_for(capabilities, q_dtype, kv_dtype)
    routes = ["coopmat", "portable"] if on_matrices else ["portable"]
    if queries == 1 or (queries <= _MOST_DECODE_QUERIES and queries * group <= _MOST_DECODE_ROWS):
        routes.insert(0, "decode")
    elif widest > _MOST_COOPMAT_DIM and capabilities.type != "software":
        routes.insert(0, "wide")
    return routes


def fitting_tilings(
    capabilities: Capabilities, route: str, heads: Heads, matrices: tuple[MatrixShape, FragmentLayouts] | None
) -> Iterator[AttentionTiling]:
    """The route's tiles that the device can hold, best first. `matrices` are those for the heads, if there are any."""
    if route == "portable":
        offered = list(portable.portable_tilings(capabilities, heads))
    elif route == "coopmat":
        offered = list(coopmat.tilings(capabilities, heads, *matrices)) if matrices else []
    elif route == "wide":
        offered = list(wide.tilings(capabilities, heads, matrices[0])) if matrices else []
    else:
        plain = list(portable.decode_tilings(capabilities, heads))
        on_matrices = list(coopmat.decode_tilings(capabilities, heads, *matrices)) if matrices else []
        on_matrices += fitting_tilings(capabilities, "wide", heads, matrices)
        offered = plain + on_matrices if capabilities.type == "software" else on_matrices + plain
    return (tiling for tiling in offered if tiling.fits(capabilities, heads))
