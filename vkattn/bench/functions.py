"""The benchmark's `score_mod` and `mask_mod` functions, which vkattn, its peer and the float64 check all share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import vkattn
from vkattn import reference
from vkattn.bench.data import SOFTCAP, AttentionData, normal, spread
from vkattn.bench.operands import Operands
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Flex
from vkattn.dtypes import INT32, HostArray
from vkattn.runtime.device import Device


def functions_of(work: Flex, library: Any, place: Callable[[HostArray], Any]) -> dict[str, Any]:
    """`score_mod` and `mask_mod`, on the functions of NumPy or PyTorch. `place` makes a table indexable."""
    window, heads, tanh, exp2 = work.window, work.heads, library.tanh, library.exp2
    document = place(np.repeat(np.arange(len(work.documents), dtype=INT32), work.documents))

    def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return q_idx >= kv_idx

    def in_document(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])

    def in_window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (q_idx >= kv_idx) & (q_idx - kv_idx < window)

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score + (kv_idx - q_idx) * exp2((h + 1) * (-8 / heads))

    def softcap(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return SOFTCAP * tanh(score / SOFTCAP)

    return {
        "score_mod": {"ALiBi": alibi, "softcap": softcap}.get(work.function),
        "mask_mod": {"documents": in_document, "window": in_window}.get(work.function, causal),
    }


def flex_data(work: Flex) -> AttentionData:
    q = normal(1, (1, work.heads, work.length, work.head_dim), work.dtype)
    k, v = (normal(seed, (1, work.kv_heads, work.length, work.head_dim), work.dtype) for seed in (2, 3))
    functions = functions_of(work, np, np.asarray)
    heads, rows = spread(work.heads, 4), spread(work.length, 9)[1:]  # row 0 would drown the others
    kv_heads = heads * work.kv_heads // work.heads
    queries, keys, values = (a.astype(np.float64) for a in (q[:, heads[:, None], rows], k[:, kv_heads], v[:, kv_heads]))
    indices = 0, heads[:, None, None], rows[:, None], np.arange(work.length)
    scores = queries @ keys.swapaxes(2, 3) * work.head_dim**-0.5
    changed = functions["score_mod"](scores, *indices) if functions["score_mod"] else scores
    want = reference.attention(queries, keys, values, bias=changed - scores, mask=functions["mask_mod"](*indices))
    return AttentionData(q, k, v, lambda result: reference.relative_error(result[:, heads[:, None], rows], want))


def flex_operands(device: Device, work: Flex, copies: int) -> Operands:
    data, upload = flex_data(work), functools.partial(vkattn.to_device, device=device)
    q, out, check = upload(data.q), upload(np.full_like(data.q, np.nan)), data.error
    keys = [(upload(data.k), upload(data.v)) for _ in range(copies)]
    functions = functions_of(work, np, upload)
    return Operands(
        lambda index: vkattn.attention(q, *keys[index % copies], **functions, out=out), out, lambda: check(out.numpy())
    )


def first_call_trial(device: Device, work: Flex) -> Trial:
    """Plain attention has run before it. A `score_mod` comes with `causal=True`, so that only one function is new."""
    q, k, v, check = flex_data(work)
    functions = functions_of(work, np, functools.partial(vkattn.to_device, device=device))
    options = functions | {"mask_mod": None, "causal": True} if functions["score_mod"] else functions
    results = [vkattn.attention(q, k, v, causal=True, device=device)]
    run = repeated(lambda: results.append(vkattn.attention(q, k, v, **options, device=device)))
    return Trial(run, 1, lambda: check(results[-1]), once=True)
