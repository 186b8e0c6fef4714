"""The benchmark's rows: what is compared with what, and the floor and the goal of each ratio."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from vkattn.bench.sizes import Sizes
from vkattn.bench.work import Attention, Cost, Flex, Inference, Limit, Linear, Packed, Step, Stream, Work
from vkattn.errors import InvalidArgumentError
from vkattn.ops.linear.formats import BLOCK_FORMATS

VKATTN = "vkattn"
UNKNOWN_LAYOUT = "vkattn, unknown element order"  # of fragments. Saved results name their subjects, so this stays
PORTABLE = "vkattn, no matrix units"
COLD = "vkattn, cold caches"
NEW_FUNCTION = "vkattn, cold caches, after plain attention"
COMPILED = "vkattn, torch.compile"
DEVICE_CACHE = "vkattn, DeviceCache"
LIMIT = "limit"
FLASH = "FlashAttention-2"
CUDNN = "cuDNN"
EFFICIENT = "PyTorch, memory-efficient"
FLEX = "FlexAttention"
GGML = "ggml"
GGML_KHR = "ggml, KHR matrices only"
GGML_SCALAR = "ggml, no matrix units"
NCNN = "ncnn"
LLAMA_CPP = "llama.cpp"
TORCH_CPU = "PyTorch, 8 CPU threads, fp32"
TORCH_CUDA = "PyTorch, CUDA, eager"
GGML_PATHS = (GGML, GGML_KHR, GGML_SCALAR)

# "speed" is their time over ours, and "rate" our rate over theirs. In the others, lower is better:
# "cost" is our time over theirs, "memory" our peak over theirs, and "seconds" is no ratio.
Metric = Literal["speed", "rate", "cost", "memory", "seconds"]


class Job(NamedTuple):
    subject: str
    work: Work

    @property
    def key(self) -> str:
        return f"{self.subject}: {self.work.name}"


class Pair(NamedTuple):
    ours: Job
    against: tuple[Job, ...]  # the fastest of them counts


@dataclass(frozen=True)
class Row:
    title: str
    pairs: tuple[Pair, ...]  # the row's value is their geometric mean
    metric: Metric = "speed"
    floor: float | None = None
    goal: float | None = None


def _versus(work: Work, *peers: str, ours: str = VKATTN) -> tuple[Pair]:
    return (Pair(Job(ours, work), tuple(Job(peer, work) for peer in peers)),)


def _beside(work: Work, other: Work, subject: str = VKATTN) -> tuple[Pair]:
    return (Pair(Job(VKATTN, work), (Job(subject, other),)),)


def _prefill(sizes: Sizes, head_dim: int, length: int, causal: bool = False) -> Attention:
    heads = round(sizes.width / head_dim)
    return Attention(sizes.lengths[-1] // length, heads, heads, length, length, head_dim, causal)


def _plain(sizes: Sizes) -> Attention:
    return _prefill(sizes, sizes.head_dims[-1], sizes.lengths[1])


def _one_sequence(sizes: Sizes, length: int, head_dim: int | None = None) -> Attention:
    return Attention(1, sizes.heads, sizes.heads, length, length, head_dim or sizes.head_dims[-1])


def _decode(sizes: Sizes, batch: int, keys: int) -> Attention:
    return Attention(batch, sizes.heads, sizes.heads // 4, 1, keys, sizes.head_dims[-1], keys="cache")


def _prefill_set(sizes: Sizes, lengths: Sequence[int]) -> dict[str, Attention]:
    return {
        f"D {head_dim}, {length:,}{', causal' * causal}": _prefill(sizes, head_dim, length, causal)
        for head_dim in sizes.head_dims
        for causal in (False, True)
        for length in lengths
    }


def _plain_read(sizes: Sizes) -> Limit:
    return Limit("plain read", Cost(1, 2 * sizes.rotation_bytes, "GB/s"))


def _limit_rows(sizes: Sizes) -> Iterator[Row]:
    matrices = Limit("matrix units alone", Cost(sizes.graph_flops, 1, "TFLOP/s"))
    read = _plain_read(sizes)
    yield Row("Prefill against the matrix units alone", _beside(_plain(sizes), matrices, LIMIT), "rate")
    for batch, keys in sizes.decodes:
        yield Row(
            f"Decode, {batch} × {keys:,}, against a read", _beside(_decode(sizes, batch, keys), read, LIMIT), "rate"
        )
    yield Row("Q5_K, 1 token, against a read", _beside(Linear("Q5_K", *sizes.matrix, 1), read, LIMIT), "rate")


def _prefill_rows(sizes: Sizes) -> Iterator[Row]:
    shapes = _prefill_set(sizes, sizes.lengths)
    for title, work in shapes.items():
        yield Row(title, _versus(work, FLASH), goal=1.0)
        yield Row(title, _versus(work, CUDNN))
        yield Row(title, _versus(work, GGML), floor=1.2, goal=1.6)
    for peer, floor, goal in ((FLASH, 0.9, 1.15), (CUDNN, None, None), (GGML, None, None)):
        yield Row("Geometric mean", tuple(_versus(work, peer)[0] for work in shapes.values()), "speed", floor, goal)


def _option_rows(sizes: Sizes) -> Iterator[Row]:
    plain, heads = _plain(sizes), sizes.heads
    for title, work in {
        f"GQA {heads}:{heads // 4}": replace(
            plain, batch=max(plain.batch * plain.heads // heads, 1), heads=heads, kv_heads=heads // 4
        ),
        f"Length {sizes.ragged_length:,}": replace(plain, q_len=sizes.ragged_length, kv_len=sizes.ragged_length),
        "Padding mask": replace(plain, padded=True),
        "bshd": replace(plain, layout="bshd"),
        "bf16": replace(plain, dtype="bfloat16"),
    }.items():
        yield Row(f"{title} against plain", _beside(work, plain), "rate", 0.75, 0.95)
    causal = _prefill(sizes, plain.head_dim, sizes.lengths[-1], True)
    window = causal.kv_len // 16
    yield Row(f"Window of {window:,} against causal", _beside(replace(causal, window=window), causal), "speed", 4, 7)


def _head_size_rows(sizes: Sizes) -> Iterator[Row]:
    for head_dim in sizes.other_head_dims:
        yield Row(f"D {head_dim}", _versus(_prefill(sizes, head_dim, sizes.lengths[1]), FLASH), floor=0.5, goal=0.9)
    for causal in (False, True):
        work = replace(_one_sequence(sizes, sizes.lengths[1]), batch=2, causal=causal)
        title = f"D {work.head_dim}, 2 × {work.heads} heads{', causal' * causal}"
        yield Row(title, _versus(work, FLASH), floor=0.75)


def _unknown_layout_rows(sizes: Sizes) -> Iterator[Row]:
    for title, work in _prefill_set(sizes, sizes.lengths[1:2]).items():
        yield Row(title, _versus(work, GGML_KHR, ours=UNKNOWN_LAYOUT), floor=1.2, goal=2.5)


def _portable_rows(sizes: Sizes) -> Iterator[Row]:
    for title, work in _prefill_set(sizes, sizes.lengths[1:2]).items():
        yield Row(title, _versus(work, GGML_SCALAR, ours=PORTABLE), floor=1.0, goal=1.4)


def _decode_rows(sizes: Sizes) -> Iterator[Row]:
    for index, (batch, keys) in enumerate(sizes.decodes):
        work, title = _decode(sizes, batch, keys), f"{batch} × {keys:,}"
        yield Row(title, _versus(work, FLASH))
        yield Row(title, _versus(work, CUDNN), floor=0.85, goal=1.0)
        yield Row(title, _versus(work, *GGML_PATHS), floor=None if index else 1.1)
        yield Row(f"{title}, paged against contiguous", _beside(replace(work, keys="paged"), work), "cost", goal=1.1)
        yield Row(f"{title}, q8_0 against fp16", _beside(replace(work, keys="q8_0"), work), goal=1.4)


def _mask_calls(sizes: Sizes) -> Iterator[Row]:
    length, documents = sizes.lengths[1], 8
    causal = Attention(2, sizes.heads, sizes.heads // 4, length, length, sizes.head_dims[-1], causal=True)
    for work in (replace(causal, mask="bool"), replace(causal, mask="float")):
        yield Row(f"Causal as a {work.mask} mask, against causal", _beside(work, causal), "speed", 0.75, 0.95)
    masked = replace(causal, batch=1, q_len=2 * length, kv_len=2 * length, mask="bool", documents=documents)
    batch = replace(causal, batch=documents, q_len=2 * length // documents, kv_len=2 * length // documents)
    yield Row(f"{documents} documents as a mask, against a batch", _beside(masked, batch), "speed", 0.6, 0.85)


def _decode_calls(sizes: Sizes) -> Iterator[Row]:
    (_, longest), (batch, keys), head_dim = *sizes.decodes, sizes.head_dims[-1]
    lengths = (longest, *[sizes.lengths[0] // 4] * (2 * batch - 1))
    ragged = replace(_decode(sizes, len(lengths), longest), keys="tensor", kv_lens=lengths)
    one = replace(_decode(sizes, 1, sum(lengths)), keys="tensor")
    title = f"Decode, one long sequence and {len(lengths) - 1} short, against as many keys in one"
    yield Row(title, _beside(ragged, one), "speed", 0.65, 0.9)

    mla = Attention(batch, sizes.heads // 2, 1, 1, keys, 9 * head_dim // 2, value_dim=4 * head_dim, values_in_keys=True)
    wide = replace(mla, heads=4 * sizes.heads, kv_len=sizes.lengths[1])
    yield Row(f"MLA decode, {wide.heads}:1", _versus(wide, EFFICIENT), floor=1.0, goal=2.0)
    for values, work in (("V in K", mla), ("V apart", replace(mla, values_in_keys=False))):
        title = f"MLA decode, {work.heads}:1, {values}, against a read"
        yield Row(title, _beside(work, _plain_read(sizes), LIMIT), "rate", 0.5, 0.8)

    for count, floor in ((sizes.lengths[0] // 2, 0.8), (sizes.lengths[1], 0.8), (longest, None)):
        yield Row(f"Decode on {count:,} keys", _versus(_decode(sizes, 1, count), CUDNN), floor=floor, goal=1.0)


def _score_calls(sizes: Sizes) -> Iterator[Row]:
    llama = replace(_one_sequence(sizes, sizes.lengths[1]), causal=True)
    gemma = replace(llama, kv_heads=sizes.heads // 2)
    yield Row("Softcap against plain", _beside(replace(gemma, score_term="softcap"), gemma), "speed", 0.7, 0.9)
    yield Row("ALiBi against plain", _beside(replace(llama, score_term="ALiBi"), llama), "speed", 0.7, 0.9)
    heads, length = sizes.heads // 2, sizes.lengths[0] // 2
    t5 = Attention(sizes.heads // 4, heads, heads, length, length, sizes.head_dims[0], score_term="bias")
    yield Row("T5's bias", _versus(t5, CUDNN), floor=0.7, goal=0.9)
    plain, causal = _plain(sizes), replace(_plain(sizes), causal=True)
    yield Row(
        "Scores 8 times as large, against plain", _beside(replace(plain, score_gain=8), plain), "speed", 0.85, 0.97
    )
    peaked = replace(causal, score_gain=3, first_key_lead=20)
    yield Row("Causal, with the first key far above the rest, against plain", _beside(peaked, causal))


def _shape_calls(sizes: Sizes) -> Iterator[Row]:
    (short, long, _), (narrow, wide), heads = sizes.lengths, sizes.head_dims, sizes.heads
    vit, sdxl, flux, tokens = 3 * heads // 8, 5 * heads // 16, 3 * heads // 4, long + long // 8
    works = {f"A prompt of {n}": Attention(1, heads, heads // 4, n, n, wide, True) for n in (short // 8, short // 2)}
    works["ViT"] = Attention(2 * heads, vit, vit, 197, 197, narrow)
    works["SDXL's cross-attention"] = Attention(2, sdxl, sdxl, long, 77, narrow)
    works["Flux"] = Attention(1, flux, flux, tokens, tokens, wide, dtype="bfloat16")
    for title, work in works.items():
        yield Row(title, _versus(work, FLASH), floor=0.9, goal=1.05)


def _call_rows(sizes: Sizes) -> Iterator[Row]:
    """The calls that real models make."""
    for rows in (_mask_calls, _decode_calls, _score_calls, _shape_calls):
        yield from rows(sizes)


def _port_rows(sizes: Sizes) -> Iterator[Row]:
    length, decode = sizes.lengths[1] // 2, replace(_decode(sizes, 1, sizes.lengths[1]), keys="tensor")
    for kernel in ("staged", "cross", "cross_image"):
        work = replace(decode, q_len=length, kv_len=length, causal=True, kernel=kernel)
        yield Row(f"{kernel}, causal, {length:,} tokens", _versus(work), "seconds")
    yield Row(f"staged, decode on {decode.kv_len:,} keys", _versus(replace(decode, kernel="staged")), "seconds")
    for kernel, tokens in itertools.product(("noshuffle", "noshuffle_image"), (1, sizes.linear_tokens[-1])):
        product = Linear("Q5_K", *sizes.matrix, tokens, kernel)
        yield Row(f"{kernel}, {_linear_title(product)}", _versus(product), "seconds")


def _spread_lengths(total: int, shortest: int, longest: int) -> tuple[int, ...]:
    """The longest geometric series that fits `total`, and what it leaves, with short and long ones mixed."""
    series = (
        [round(shortest * (longest / shortest) ** (step / steps)) for step in range(steps + 1)]
        for steps in itertools.count(1)
    )
    *_, lengths = itertools.takewhile(lambda each: sum(each) < total, series)
    lengths.append(total - sum(lengths))
    return (*lengths[0::3], *lengths[1::3], *lengths[2::3])


def _packed_rows(sizes: Sizes) -> Iterator[Row]:
    _, keys, tokens = sizes.lengths
    lengths = _spread_lengths(tokens, max(keys // 256, 1), keys)
    prompts = Packed(sizes.heads, sizes.heads // 4, sizes.head_dims[-1], lengths)
    title = f"{tokens:,} tokens in {len(lengths)} sequences of {min(lengths)} to {max(lengths):,}"
    yield Row(title, _versus(prompts, FLASH), floor=0.8, goal=1.0)
    chunk, singles = sizes.linear_tokens[-1], 4 * sizes.decodes[-1][0] - 1
    histories = tuple(keys - 7 * sequence % (keys // 32) for sequence in range(1 + singles))
    mixed = replace(prompts, q_lens=(chunk, *[1] * singles), paged_lens=histories)
    title = f"A chunk of {chunk} with {singles} single tokens, paged, against two calls"
    yield Row(title, _beside(mixed, replace(mixed, apart=True)), floor=0.8, goal=1.0)


def _function_rows(sizes: Sizes) -> Iterator[Row]:
    causal = Flex("causal", sizes.heads, sizes.heads // 4, sizes.lengths[-1] // 2, sizes.head_dims[-1])
    documents, window = replace(causal, function="documents"), replace(causal, function="window")
    works = {
        "Causal": causal,
        f"{len(documents.documents)} documents": documents,
        f"Window of {window.window:,}": window,
        "ALiBi": replace(causal, function="ALiBi"),
        "Softcap": replace(causal, function="softcap"),
    }
    for title, work in works.items():
        yield Row(title, _versus(work, FLEX))
    yield Row("Geometric mean", tuple(_versus(work, FLEX)[0] for work in works.values()), floor=0.75, goal=1.0)
    for name, work in (("mask_mod", documents), ("score_mod", works["ALiBi"])):
        first = replace(work, length=sizes.lengths[0], first_call=True)
        yield Row(f"First call with a new {name}", _versus(first, ours=NEW_FUNCTION), "seconds", 3, 1)


def _linears(sizes: Sizes, format: str, token_counts: Sequence[int]) -> list[Linear]:
    return [Linear(format, *shape, tokens) for tokens in token_counts for shape in (sizes.matrix, sizes.matrix[::-1])]


def _linear_title(work: Linear) -> str:
    return f"{work.rows}×{work.depth}, {work.tokens} token{'s' * (work.tokens > 1)}"


def _q5_k_rows(sizes: Sizes) -> Iterator[Row]:
    targets = {sizes.linear_tokens[0]: (1.1, 1.4), sizes.linear_tokens[-1]: (1.2, 2.0)}
    for work in _linears(sizes, "Q5_K", sizes.linear_tokens):
        yield Row(_linear_title(work), _versus(work, *GGML_PATHS), "speed", *targets.get(work.tokens, (None, 1.2)))


def _format_rows(sizes: Sizes) -> Iterator[Row]:
    """Only some formats are timed on both shapes, to keep the group short."""
    both_shapes = ("Q4_K", "Q6_K", "Q5_1", "Q8_0", "F16", "F32")
    token_counts = (sizes.linear_tokens[0], sizes.linear_tokens[-1])
    for format in both_shapes:
        for work in _linears(sizes, format, token_counts):
            yield Row(f"{format}, {_linear_title(work)}", _versus(work, GGML), goal=1.2)
    for format in [format for format in BLOCK_FORMATS if format not in ("Q5_K", *both_shapes)]:
        for work in (Linear(format, *sizes.matrix, tokens) for tokens in token_counts):
            yield Row(f"{format}, {_linear_title(work)}", _versus(work, GGML), floor=1.0, goal=1.3)


def _streaming_rows(sizes: Sizes) -> Iterator[Row]:
    columns = sizes.matrix[0]
    for function in ("add", "swiglu", "gelu", "cast", "rms_norm", "layer_norm"):
        for dtype, itemsize in (("float32", 4), ("float16", 2), ("bfloat16", 2)):
            work = Stream(function, dtype, sizes.rotation_bytes // 4 // itemsize // columns, columns)
            title = f"{function}, {dtype}" + f" to {work.result_dtype}" * (function == "cast")
            yield Row(f"{title}, against a read", _beside(work, _plain_read(sizes), LIMIT), "rate", 0.7, 0.9)


def _model_rows(sizes: Sizes) -> Iterator[Row]:
    """A model of several GB has more rows, and other targets."""
    prompt, generated, history = sizes.linear_tokens[-1], sizes.lengths[0] // 8, sizes.lengths[-1]
    for path in sizes.models:
        is_large = Path(path).stat().st_size > 2 << 30
        rows = {
            "generating": (Inference(path, "generate", 1, generated), *((1.4, 1.8) if is_large else (1.15, 1.5))),
            f"a prompt of {prompt}": (Inference(path, "prompt", prompt), 1.4, 1.8),
        }
        if is_large or sizes.name == "tiny":
            rows[f"generating after {history:,}"] = (Inference(path, "generate", history, generated), 1.4, 1.8)
            rows["16 sequences"] = (Inference(path, "generate", 16, generated, 16), 2.5, 4.0)
            rows["first token of a new process"] = (Inference(path, "first token", 16), 1.0, 2.0)
        for title, (work, floor, goal) in rows.items():
            yield Row(f"{Path(path).stem}, {title}", _versus(work, LLAMA_CPP), "speed", floor, goal)


def _torch_rows(sizes: Sizes) -> Iterator[Row]:
    for work in sizes.encoders:
        title = f"{work.model}, {work.batch} × {work.tokens:,} tokens"
        yield Row(title, _versus(work, TORCH_CPU, ours=COMPILED), floor=20)
        yield Row(title, _versus(work, TORCH_CUDA, ours=COMPILED), goal=1.3)


def _transformers_rows(sizes: Sizes) -> Iterator[Row]:
    work = sizes.generation
    title = f"DeviceCache, generating after {work.prompt} tokens"
    yield Row(title, _versus(work, TORCH_CPU, ours=DEVICE_CACHE), floor=0.7, goal=1)


def _memory_rows(sizes: Sizes) -> Iterator[Row]:
    lengths = sizes.lengths[1], 10 * sizes.lengths[1]
    short, long = (replace(_one_sequence(sizes, length), causal=True, timing="peak memory") for length in lengths)
    title = f"{long.kv_len:,} tokens against {short.kv_len:,}"
    yield Row(f"Time, {title}", _beside(long, short), "cost")
    # Linear growth is ten times, and a tenth more allows for buffers that are rounded up.
    yield Row(f"Peak memory, {title}", _beside(long, short), "memory", floor=11)


def _step_rows(sizes: Sizes) -> Iterator[Row]:
    history = _decode(sizes, 1, 128)
    bare = Step("bare submit and wait", history)
    yield Row("Replayed step against a bare submit", _beside(Step("replayed step", history), bare), "cost", floor=2)
    yield Row("Plain step against a bare submit", _beside(Step("plain step", history), bare), "cost", goal=2)
    # vkattn polls for a moment before it sleeps, which by itself beats vkWaitForFences.
    polled = Step("bare submit and poll", history)
    for kind in ("replayed step", "plain step"):
        yield Row(f"{kind.capitalize()} against a polled submit", _beside(Step(kind, history), polled), "cost")


def _host_rows(sizes: Sizes) -> Iterator[Row]:
    work = replace(_one_sequence(sizes, sizes.lengths[1]), dtype="float32", timing="whole call")
    yield Row("NumPy in and out, fp32", _versus(work, NCNN), floor=2, goal=4)


def _first_call_rows(sizes: Sizes) -> Iterator[Row]:
    """In this order in one process: the first also probes the driver and runs the self-test."""
    for when, head_dim in zip(("in a new process", "at a new head size"), sizes.head_dims[::-1], strict=True):
        work = replace(_one_sequence(sizes, sizes.lengths[0], head_dim), causal=True, timing="first call")
        yield Row(f"First call {when}, D {head_dim}", _versus(work, ours=COLD), "seconds", 3, 1)


_GROUPS = {
    "limits": _limit_rows,
    "prefill": _prefill_rows,
    "options": _option_rows,
    "head-sizes": _head_size_rows,
    "unknown-order": _unknown_layout_rows,
    "portable": _portable_rows,
    "decode": _decode_rows,
    "calls": _call_rows,
    "packed": _packed_rows,
    "functions": _function_rows,
    "q5_k": _q5_k_rows,
    "formats": _format_rows,
    "ports": _port_rows,
    "streaming": _streaming_rows,
    "models": _model_rows,
    "torch": _torch_rows,
    "transformers": _transformers_rows,
    "memory": _memory_rows,
    "step": _step_rows,
    "host": _host_rows,
    "first-call": _first_call_rows,
}
GROUPS = tuple(_GROUPS)


def select_rows(sizes: Sizes, groups: Sequence[str] = GROUPS) -> dict[str, list[Row]]:
    for group in groups:
        if group not in GROUPS:
            raise InvalidArgumentError(f"there is no group {group!r}; choose from {', '.join(GROUPS)}")
    return {group: list(rows(sizes)) for group, rows in _GROUPS.items() if group in groups}


def jobs_of(groups: dict[str, list[Row]]) -> list[Job]:
    """Each job once, with those that are compared next to each other."""
    pairs = [pair for rows in groups.values() for row in rows for pair in row.pairs]
    return list(dict.fromkeys(job for pair in pairs for job in (pair.ours, *pair.against)))
