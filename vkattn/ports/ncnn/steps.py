"""Launches the three steps of ncnn's attention on stacks. The stacks' packing chooses among the sibling shaders."""

from vkattn.core.launch import launch, specialize
from vkattn.integers import ceil_div
from vkattn.ports.call import sized_kernel
from vkattn.ports.ncnn.budget import SIDE, product_loops, softmax_loops
from vkattn.ports.ncnn.stacks import Stack
from vkattn.ports.ncnn.variants import SUFFIXES


def launch_qk(q: Stack, k: Stack, mask: Stack | None, scores: Stack, specialize: bool = False) -> None:
    """A `mask` of one matrix serves every head."""
    sizes = {
        "M": scores.height,
        "N": scores.width,
        "K": q.height,
        "B": scores.count,
        "attn_mask_dims": 3 if mask is not None and mask.count > 1 else 2,
    }
    variant = scores.form.variant("qk_cross" + SUFFIXES[q.pack, scores.pack])
    launch(
        scores.device,
        sized_kernel(variant, sizes, specialize, attn_mask=int(mask is not None)),
        (ceil_div(scores.width, SIDE), ceil_div(scores.height, SIDE), scores.count),
        {"q": q.storage, "k": k.storage, "scores": scores.storage, "mask": None if mask is None else mask.storage},
        sizes,
        loops=product_loops(q.height, q.pack, scores.pack),
        work=2 * scores.count * scores.height * scores.pack * scores.width * q.height * q.pack,
    )


def launch_softmax(scores: Stack, probs: Stack) -> None:
    launch(
        scores.device,
        specialize(scores.form.variant(f"cross_softmax{scores.pack}"), {}),
        (scores.height, scores.count, 1),
        {"scores": scores.storage, "probs": probs.storage},
        {"keys": scores.width},
        loops=softmax_loops(scores.width),
        work=32 * scores.count * scores.height * scores.pack * scores.width,
    )


def launch_qkv(probs: Stack, v: Stack, context: Stack, specialize: bool = False) -> None:
    sizes = {"M": probs.height, "N": v.height, "K": probs.width, "B": probs.count}
    launch(
        probs.device,
        sized_kernel(probs.form.variant("qkv_cross" + SUFFIXES[probs.pack, v.pack]), sizes, specialize),
        (ceil_div(v.height, SIDE), ceil_div(probs.height, SIDE), probs.count),
        {"probs": probs.storage, "v": v.storage, "context": context.storage},
        sizes,
        loops=product_loops(probs.width, probs.pack, v.pack),
        work=2 * probs.count * probs.height * probs.pack * probs.width * v.height * v.pack,
    )
