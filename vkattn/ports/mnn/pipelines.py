"""MNN's attention layer: append to the caches, and attend over them, by one of three pipelines."""

from vkattn.core.arguments import flag, integer, one_of, softmax_scale
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ports.call import PortCall
from vkattn.ports.mnn import arguments
from vkattn.ports.mnn.arguments import MaskMode
from vkattn.ports.mnn.budget import Pipeline, Sizes, obstacle
from vkattn.ports.mnn.products import Scoring
from vkattn.ports.mnn.stages import Job, run_pipeline
from vkattn.ports.scratch import Scratch
from vkattn.ports.workgroups import Slice


@torch_guarded
def staged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    key_cache: ArrayLike = None,
    value_cache: ArrayLike = None,
    *,
    pipeline: Pipeline,
    past_len: int = 0,
    mask: ArrayLike = None,
    mask_mode: MaskMode | None = None,
    scale: float | None = None,
    value_c4: bool = False,
    attention_c4: bool = False,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Attention of `query` [B,Sq,H,D] over `past_len` cached tokens and the new `key` and `value` [B,S,Hk,D].

    The new tokens are appended in place to `key_cache` [B,Hk,D,Lmax] and `value_cache` [B,Hk,Lmax,D], if given.
    The result is [B,Sq,H,D]. `value_c4` and `attention_c4` put `value` and the result in the C4 layout.

    All pipelines give the same answer. "decode" takes Sq = S = 1, "long_prefill" takes past_len = 0, and
    "short_prefill" takes anything, including the decode calls that have a mask or a C4 result.

    `mask` [1 or B,Sq,Lm] covers the last Lm keys. `mask_mode` defaults to "add" for a float mask, "set" for an int32
    one and "causal" for none. As in MNN, a row with every key hidden gives the mean of the values.
    """
    call = PortCall(
        device, out, query=query, key=key, value=value, key_cache=key_cache, value_cache=value_cache, mask=mask
    )
    value_c4 = flag("value_c4", value_c4)
    batch, q_len, heads, new_len, kv_heads, head_dim = arguments.check_qkv(call, value_c4)
    dtype = call.dtype("query", "key", "value", "key_cache", "value_cache")
    attention_c4 = flag("attention_c4", attention_c4)
    shape = arguments.token_shape(batch, q_len, heads, head_dim, attention_c4)
    if "key_cache" in call:
        past_len = arguments.check_room(past_len, new_len, call.array("key_cache").shape[3])
    elif integer("past_len", past_len, 0):
        raise InvalidArgumentError(f"past_len is {past_len}; pass the key_cache and value_cache that hold those tokens")
    sizes = Sizes(batch, heads, kv_heads, q_len, int(past_len) + new_len, head_dim, head_dim, dtype.itemsize)

    mode = arguments.mask_mode_of(call, "mask", mask_mode, dtype, batch)
    planes, _, mask_len = call.shape("mask", "mask_batch", "q_len", "mask_len") if "mask" in call else (1, 0, 0)
    if mask_len > sizes.kv_len:
        raise InvalidArgumentError(f"mask has {mask_len} columns; pass at most one for each of the {sizes.kv_len} keys")
    scale = softmax_scale(scale, head_dim)
    scoring = Scoring(scale, mode, arguments.lowest(dtype), mask_batch=planes, mask_len=mask_len)
    pipeline = _runnable(call, pipeline, sizes, new_len, plain="mask" not in call and not attention_c4)

    with call.device.operation():
        output, scratch = call.output(shape, dtype, out), Scratch(call.device)
        caches = (call.updated("key_cache"), call.updated("value_cache")) if "key_cache" in call else None
        whole_mask = call.tensor("mask") if "mask" in call else None

        def masks(part: Slice) -> Tensor:
            assert whole_mask is not None
            return scratch.source("mask", whole_mask.narrow(1, part.queries.start, len(part.queries)))

        job = Job(
            sizes,
            scratch,
            call.tensor("query"),
            call.tensor("key"),
            call.tensor("value"),
            output,
            scoring,
            masks=None if whole_mask is None else masks,
            caches=caches,
            value_c4=value_c4,
            attention_c4=attention_c4,
            specialize=specialize,
        )
        run_pipeline(pipeline, job)
        for cache in caches or ():
            call.result(cache)
        return call.result(output)


def _runnable(call: PortCall, pipeline: Pipeline, sizes: Sizes, new_len: int, *, plain: bool) -> Pipeline:
    """The pipeline to run, once it is known that no step of it will be refused after the caches have changed."""
    one_of("pipeline", pipeline, ("decode", "short_prefill", "long_prefill"))
    if pipeline == "decode" and (sizes.q_len, new_len) != (1, 1):
        raise InvalidArgumentError(
            f"pipeline is 'decode', with {sizes.q_len} queries and {new_len} new keys; pass 'short_prefill'"
        )
    if pipeline == "long_prefill" and sizes.kv_len != new_len:
        raise InvalidArgumentError("pipeline is 'long_prefill', which takes no past_len; pass 'short_prefill'")
    if pipeline == "decode" and not plain:
        pipeline = "short_prefill"
    limits = call.device.capabilities.limits
    reason = obstacle(limits, pipeline, sizes)
    for name in ("value", "key_cache"):
        if name in call and call.array(name).size * sizes.itemsize > limits.binding_reach:
            reason = f"cannot bind {name}, which is larger than {limits.binding_reach:,} bytes"
    if reason is not None:
        raise UnsupportedError(f"on {call.device.name}, the {pipeline} pipeline {reason}; use vkattn.attention")
    return pipeline
