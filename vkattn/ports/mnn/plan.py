"""Chooses one of MNN's pipelines for an attention call, and how much of the call it takes at once."""

from dataclasses import dataclass, replace

from vkattn.errors import UnsupportedError
from vkattn.integers import round_up
from vkattn.ports.mnn.budget import Pipeline, Sizes, obstacle, score_budget
from vkattn.runtime.capabilities import Capabilities

# MNN's rule when it does not tune.
LONG_PREFILL_FROM = 513
# Fewer heads at once are better than slices of fewer queries than this, each of which reads all the keys again.
_WANTED_SLICE = 128


@dataclass(frozen=True)
class StagedPlan:
    """Each run of the pipeline takes `items` batch items, and `kv_heads` KV heads with their query heads."""

    pipeline: Pipeline
    items: int
    kv_heads: int


def plan_staged(capabilities: Capabilities, sizes: Sizes, *, plain_scores: bool) -> StagedPlan:
    """`plain_scores` says that no mask or softcap changes the scores, which is all that the decode kernels can do."""
    limits = capabilities.limits
    one_group = replace(sizes, batch=1, heads=sizes.heads // sizes.kv_heads, kv_heads=1)
    pipeline: Pipeline = "short_prefill"
    if sizes.q_len == 1 and plain_scores:
        pipeline = "decode"
    elif (
        sizes.q_len >= LONG_PREFILL_FROM
        and sizes.value_dim == sizes.head_dim
        and obstacle(limits, "long_prefill", one_group) is None
    ):
        pipeline = "long_prefill"
    if reason := obstacle(limits, pipeline, one_group):
        raise UnsupportedError(f'kernel="staged" {reason}; use kernel="auto"')

    queries = 1 if pipeline == "decode" else min(round_up(sizes.q_len, 4), _WANTED_SLICE)
    group_bytes = max(one_group.whole_bytes(pipeline), one_group.query_bytes * queries)
    groups = max(1, score_budget(capabilities) // group_bytes)
    return StagedPlan(pipeline, min(sizes.batch, max(1, groups // sizes.kv_heads)), min(sizes.kv_heads, groups))
