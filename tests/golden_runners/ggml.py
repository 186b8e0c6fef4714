"""Runs the goldens of ggml's kernels."""

import numpy as np

from golden_runners import Runner
from vkattn import kernels


def options(trial):
    return {"path": trial.mode.path, "specialize": trial.mode.specialize}


def run_transpose(trial):
    want = trial.case["output"]
    transpose = getattr(kernels, trial.case.kernel)
    out = trial.guarded(want.shape, want.dtype)
    return {"output": transpose(trial.holding(trial.case["input"]), out=out, **options(trial))}


def run_gemm(trial):
    n, m, offset = (trial.params[name] for name in ("n", "m", "dst_offset_bytes"))
    before = np.full(offset // 4 + n * m, np.nan, np.float32)
    operands = [trial.holding(trial.case[name]) for name in ("q", "qh", "s", "d", "dm", "activations_t")]
    out = trial.holding(before)
    after = kernels.gemm_noshuffle_q5_k_f32(*operands, n=n, dst_offset_bytes=offset, out=out, **options(trial)).numpy()
    assert after[: offset // 4].tobytes() == before[: offset // 4].tobytes()
    return {"dst": after[offset // 4 :].reshape(n, m)}


def on_both_paths(run):
    def features(mode):
        return ["texel_buffers"] if mode.path == "image" else []

    return Runner(run, paths=("buffer", "image"), features=features, specialized_once=True)


RUNNERS = {
    "transpose_16": on_both_paths(run_transpose),
    "transpose_32": on_both_paths(run_transpose),
    "transpose_32_16": on_both_paths(run_transpose),
    "gemm_noshuffle_q5_k_f32": on_both_paths(run_gemm),
}
