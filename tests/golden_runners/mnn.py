"""Runs the goldens of MNN's kernels and pipelines through their public functions."""

import functools

import numpy as np

from golden_runners import Runner
from vkattn import kernels

STORAGE = {"fp32": np.float32, "fp16": np.float16}
TILES = ("tile_q", "tile_kv", "tile_dk", "tile_dv")
SCORING = ("scale", "mask_mode")


def run(trial, function, scalars, **fixed):
    """The files name their arrays and scalars as the functions do."""
    case, storage = trial.case, STORAGE[trial.mode.precision]

    def stored(name):
        return np.dtype(storage) if case[name].dtype.kind == "f" else case[name].dtype

    arrays = {name.removesuffix("_in"): trial.holding(case[name].astype(stored(name))) for name in case.meta["inputs"]}
    outs = {name: trial.guarded(case[name].shape, stored(name)) for name in case.meta["outputs"] if name not in arrays}
    if outs:
        fixed["out"] = tuple(outs.values()) if len(outs) > 1 else next(iter(outs.values()))
    options = {name: trial.params[name] for name in scalars if name in trial.params}
    getattr(kernels, function)(**arrays, **options, **fixed, specialize=trial.mode.specialize)
    return arrays | outs


def runner(function, *scalars, **fixed):
    run_one = functools.partial(run, function=function, scalars=scalars, **fixed)
    return Runner(run_one, {precision: precision for precision in STORAGE}, specialized_once=True)


RUNNERS = {
    kernel: runner(kernel, *scalars)
    for kernel, scalars in {
        "rearrange_qkv": (*TILES, "value_c4"),
        "rearrange_mask": ("tile_q", "tile_kv"),
        "qkv_transpose_output": ("q_len", "head_dim", "attention_c4"),
        "rearrange_q": (),
        "rearrange_k": ("past_len", "prefill"),
        "rearrange_v": ("past_len", "prefill", "value_c4"),
        "rearrange_mask_shortprefill": (),
        "matmul_qk_div_mask_prefill": ("q_len", "kv_len", "mask_len", *SCORING),
        "matmul_qk_decode": ("kv_len", "scale"),
        "matmul_qkv_prefill": ("q_len", "attention_c4"),
        "matmul_qkv_decode_b4": ("unroll",),
        "matmul_qkv_decode_b8": ("unroll",),
    }.items()
} | {
    f"pipeline_{name}": runner("staged_attention", "past_len", "value_c4", "attention_c4", *SCORING, pipeline=name)
    for name in ("decode", "short_prefill", "long_prefill")
}
