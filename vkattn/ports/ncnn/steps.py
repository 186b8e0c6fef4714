"""Launches the three steps of ncnn's attention on stacks. The stacks' packing chooses among the sibling shaders."""

from vkattn.core.launch import launch, specialize
from vkattn.integers import ceil_div
from vkattn.ports.call import sized_kernel
from vkattn.ports.ncnn.budget import LEAST_SOFTMAX_THREADS, SIDE, product_loops, softmax_loops
from vkattn.ports.ncnn.stacks import Stack
from vkattn.ports.ncnn.variants import SUFFIXES
from vkattn.ports.workgroups import block_loops, plan_blocking, plan_softmax


def launch_qk(q: Stack, k: Stack, mask: Stack | None, scores: Stack, specialize: bool = False) -> None:
    """A `mask` of one matrix serves every head."""
    sizes = {
        "M": scores.height,
        "N": scores.width,
        "K": q.height,
        "B": scores.count,
        "attn_mask_dims": _mask_dims(mask),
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
    threads = max(plan_softmax(scores.device.capabilities, scores.width).shares, LEAST_SOFTMAX_THREADS)
    launch(
        scores.device,
        specialize(scores.form.variant(f"cross_softmax{scores.pack}"), {"THREADS": threads}),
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


def launch_qk_blocked(q: Stack, k: Stack, mask: Stack | None, scores: Stack) -> None:
    """As `launch_qk` from pack1 to pack4, in fp32. `scores` may be narrower than `k`."""
    queries, keys = 4 * scores.height, scores.width
    blocking = plan_blocking(scores.device.capabilities, scores.count, queries, keys, long_sums=False)
    constants = {"attn_mask": mask is not None, **blocking.constants}
    launch(
        scores.device,
        specialize(scores.form.variant("qk_cross_pack1to4.blocked"), constants),
        (ceil_div(keys, blocking.columns), ceil_div(queries, blocking.rows), scores.count),
        {"q": q.storage, "k": k.storage, "scores": scores.storage, "mask": None if mask is None else mask.storage},
        {"M": scores.height, "N": keys, "K": q.height, "attn_mask_dims": _mask_dims(mask), "slots": k.width},
        loops=block_loops(q.height),
        work=2 * scores.count * queries * keys * q.height,
    )


def launch_qkv_blocked(probs: Stack, v: Stack, context: Stack) -> None:
    """As `launch_qkv` on pack4, in fp32. `probs` may be narrower than `v`."""
    queries, channels = 4 * probs.height, 4 * v.height
    blocking = plan_blocking(probs.device.capabilities, probs.count, queries, channels, long_sums=True)
    launch(
        probs.device,
        specialize(probs.form.variant("qkv_cross_pack4.blocked"), blocking.constants),
        (ceil_div(channels, blocking.columns), ceil_div(queries, blocking.rows), probs.count),
        {"probs": probs.storage, "v": v.storage, "context": context.storage},
        {"M": probs.height, "N": v.height, "K": probs.width, "slots": v.width},
        loops=block_loops(probs.width),
        work=2 * probs.count * queries * channels * probs.width,
    )


def _mask_dims(mask: Stack | None) -> int:
    return 3 if mask is not None and mask.count > 1 else 2
