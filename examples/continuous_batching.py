"""Continuous batching on a pool of pages, with chunked prompts and a shared prefix. Each step replays one graph."""

from types import SimpleNamespace as Request

import numpy as np

import vkattn

LAYERS, HEADS, KV_HEADS, DIM, WIDTH, VOCABULARY = 2, 4, 2, 16, 64, 96  # a toy model, with random weights
PAGES, PAGE_SIZE, ROWS, SEQUENCES = 28, 8, 24, 3  # the pool, and the most tokens and requests of a step

rng = np.random.default_rng(0)
shapes = [(VOCABULARY, WIDTH)] * 2 + [((HEADS + 2 * KV_HEADS) * DIM, WIDTH), (WIDTH, HEADS * DIM)] * LAYERS
weights = [rng.standard_normal(shape, np.float32) / 4 for shape in shapes]
embeddings, head, *projections = (vkattn.QuantizedWeight.from_bytes(w, w.shape, "F32") for w in weights)
pools = vkattn.zeros((LAYERS, 2, PAGES, KV_HEADS, PAGE_SIZE, DIM))
sizes = [ROWS, ROWS, ROWS, SEQUENCES + 1, SEQUENCES, (SEQUENCES, PAGES)]
ids, positions, slots, starts, lengths, table = inputs = [vkattn.zeros(size, "int32") for size in sizes]

with vkattn.default_device().capture() as graph:
    x = vkattn.embedding(ids, embeddings)
    for kv, to_qkv, to_x in zip(pools, projections[::2], projections[1::2], strict=True):
        qkv = vkattn.linear(vkattn.rms_norm(x), to_qkv, kernel="tiled").reshape(ROWS, -1, DIM)
        qk = vkattn.rope(qkv[None, :, :-KV_HEADS], positions, layout="bshd")[0]
        vkattn.write_pages(*kv, qk[:, HEADS:], qkv[:, -KV_HEADS:], slots)
        out = vkattn.attention_varlen(qk[:, :HEADS], *kv, starts, block_table=table, kv_lens=lengths, causal=True)
        x = vkattn.linear(out.reshape(ROWS, -1), to_x, residual=x, kernel="tiled")
    likeliest = vkattn.sample(vkattn.linear(x, head, kernel="tiled"), temperature=0)


def step(requests):
    """Run as many new tokens as fit, the shortest runs first. A request that has run all of its own gets one more."""
    requests = sorted(requests, key=lambda request: len(request.tokens) - request.cached)
    new_ids, new_positions, new_slots, ends, kv_lens, pages = arrays = [np.zeros(size, np.int32) for size in sizes]
    new_slots[:] = -1  # spare rows write nothing
    for i, request in enumerate(requests):
        span = np.arange(request.cached, len(request.tokens))[: ROWS - ends[i]]
        rows, ends[i + 1 :] = slice(ends[i], ends[i] + len(span)), ends[i] + len(span)
        kv_lens[i] = request.cached = request.cached + len(span)
        pages[i, : len(request.pages)] = request.pages
        new_ids[rows], new_positions[rows] = np.take(request.tokens, span), span
        new_slots[rows] = pages[i, span // PAGE_SIZE] * PAGE_SIZE + span % PAGE_SIZE
    for tensor, array in zip(inputs, arrays, strict=True):
        vkattn.to_device(array, out=tensor)
    graph.replay()
    for request, token in zip(requests, likeliest.numpy()[ends[1:] - 1].tolist(), strict=False):
        request.tokens += [token] * (request.cached == len(request.tokens))


def serve(prefix, prompts, new_tokens):
    """What follows `prefix + prompt`, for each prompt. The whole pages of `prefix` are computed and stored once."""
    shared = list(range(len(prefix) // PAGE_SIZE))
    common = Request(tokens=prefix[: len(shared) * PAGE_SIZE], cached=0, pages=shared)
    while common.cached < len(shared) * PAGE_SIZE:
        step([common])
    free, waiting, running, answers = list(range(len(shared), PAGES)), list(enumerate(prompts)), {}, {}
    while waiting or running:
        while waiting and len(running) < SEQUENCES:
            number, prompt = waiting.pop(0)
            stop = len(prefix + prompt) + new_tokens
            own = [free.pop() for _ in range(common.cached, stop, PAGE_SIZE)]
            running[number] = Request(tokens=prefix + prompt, cached=common.cached, pages=shared + own, stop=stop)
        step(running.values())
        for number in [number for number, request in running.items() if len(request.tokens) == request.stop]:
            free += running[number].pages[len(shared) :]
            answers[number] = running.pop(number).tokens[-new_tokens:]
    return [answers[number] for number in range(len(prompts))]


prefix, *prompts = (rng.integers(0, VOCABULARY, count).tolist() for count in (35, 3, 50, 1, 17, 60, 8))
answers = serve(prefix, prompts, new_tokens=6)
for prompt, answer in zip(prompts, answers, strict=True):
    assert [answer] == serve([], [prefix + prompt], new_tokens=6)
    print(f"{len(prefix)} shared and {len(prompt):2} own tokens, then {answer}, as when it runs alone")
