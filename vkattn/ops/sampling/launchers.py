"""The dispatches of `sample`: two to draw, and two ahead of them for top-k and top-p."""

from vkattn.compiler.module import Scalar
from vkattn.core.launch import launch, specialize
from vkattn.core.splitting import Part, split
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS, UINT32
from vkattn.integers import ceil_div
from vkattn.ops.sampling import plan

SHARED_SEED_WORDS = 3  # the seed's low word, a counter, and the seed's high word
_WORK_PER_TOKEN = 128
_MOST_SCRATCH_BYTES = 32 << 20
_ROWS = (0,)


def sample_rows(
    logits: Tensor,
    result: Tensor,
    seeds: Tensor | None,
    advance: bool,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
) -> None:
    """Draw `result` [rows] from `logits` [rows, vocabulary], or without `seeds` [rows, words] take the highest.

    `advance` adds one to the first row's counter afterwards.
    """
    device, (rows, vocabulary) = logits.device, logits.shape
    limits, cuts = device.capabilities.limits, top_k is not None or top_p is not None
    tiling = plan.tiling(limits, vocabulary)
    threads, shares = tiling.draw_threads, tiling.shares
    words = 0 if seeds is None else seeds.shape[1]
    constants = {"THREADS": threads, "FORMAT": FORMATS[logits.dtype], "SEED_WORDS": words, "HAS_CUTOFFS": cuts}
    draw, pick = specialize("sample_draw", constants), specialize("sample_pick", {"THREADS": threads})
    most_rows = min(
        limits.workgroup_count[1],
        limits.submission_work // (_WORK_PER_TOKEN * vocabulary),
        min(limits.binding_reach, _MOST_SCRATCH_BYTES) // max(12 * shares, 8 * tiling.buckets * cuts),
    )

    def too_many_rows(part: Part) -> int | None:
        return 0 if part.shape[0] > most_rows else None

    for part in split((rows,), [(array, _ROWS) for array in (logits, result, seeds)], too_many_rows):
        (first,), (count,) = part.origin, part.shape
        own_logits, own_result = part.of(logits, _ROWS), part.of(result, _ROWS)
        push: dict[str, Scalar] = {
            "vocabulary": vocabulary,
            "temperature": temperature,
            "first_row": first,
            "shares": shares,
            "logits_row": logits.strides[0] * (count > 1),
            "result_row": result.strides[0] * (count > 1),
            "seeds_row": 0 if seeds is None else seeds.strides[0] * (count > 1),
            "seeds_word": 0 if seeds is None else seeds.strides[1] * (words > 1),
        }
        cutoffs = _cutoffs(own_logits, tiling, top_k, top_p, push) if cuts else None
        winners = Tensor.empty(device, (count, shares, 3), UINT32)
        own_seeds = None if seeds is None else part.of(seeds, _ROWS)
        bindings = {"logits": own_logits, "seeds": own_seeds, "cutoffs": cutoffs, "winners": winners}
        loops = 16 * ceil_div(vocabulary, 2 * shares * threads) + threads.bit_length()
        launch(device, draw, (shares, count, 1), bindings, push, loops=loops, work=_WORK_PER_TOKEN * own_logits.size)

        counter = seeds[0, 1] if seeds is not None and advance and first + count == rows else None
        bindings = {"winners": winners, "result": own_result, "counter": counter}
        push["advance"] = counter is not None
        launch(device, pick, (1, count, 1), bindings, push, loops=threads.bit_length(), work=64 * count * threads)


def _cutoffs(
    logits: Tensor, tiling: plan.SamplingTiling, top_k: int | None, top_p: float | None, push: dict[str, Scalar]
) -> Tensor:
    """Each row's lowest rank that may be drawn."""
    device, (rows, vocabulary) = logits.device, logits.shape
    buckets, depth, work = tiling.buckets, ceil_div(vocabulary, tiling.buckets), _WORK_PER_TOKEN * logits.size
    shared = {"FORMAT": FORMATS[logits.dtype], "BUCKETS": buckets}
    summaries, cutoffs = Tensor.empty(device, (rows, buckets, 2), UINT32), Tensor.empty(device, (rows,), UINT32)

    threads = tiling.summary_threads
    groups = min(buckets // threads, device.capabilities.limits.workgroup_count[0])
    kernel = specialize("sample_summarize", {**shared, "THREADS": threads, "WEIGHS": top_p is not None})
    loops = ceil_div(buckets, groups * threads) * (ceil_div(depth, 16) + 2)
    launch(device, kernel, (groups, rows, 1), {"logits": logits, "summaries": summaries}, push, loops=loops, work=work)

    threads, has = tiling.cutoff_threads, {"HAS_TOP_K": top_k is not None, "HAS_TOP_P": top_p is not None}
    kernel = specialize("sample_cutoff", {**shared, **has, "THREADS": threads, "COPIES": tiling.copies})
    passes = 4 * sum(has.values())
    reading = buckets // threads * (ceil_div(depth, 4) + 2)
    loops = passes * reading + (passes + 2) * (plan.BINS * tiling.copies // threads + 256)
    bindings = {"logits": logits, "summaries": summaries, "cutoffs": cutoffs}
    push = {**push, "top_k": top_k or 0, "top_p": top_p or 0.0}
    launch(device, kernel, (1, rows, 1), bindings, push, loops=loops, work=work)
    return cutoffs
