"""ncnn's shaders. The arrays go in and come out as the shaders hold them, so the guards surround the shader's own."""

import functools

import numpy as np

from golden_runners import Runner
from vkattn import kernels

PACKS = {"": (1, 1), "_pack1to4": (1, 4), "_pack4to1": (4, 1), "_pack4": (4, 4)}
PRECISIONS = {
    "fp32": "fp32",
    "fp16_packed": "fp16",
    "fp16_storage": "fp16",
    "fp16_packed_arithmetic": "fp16_arithmetic",
    "fp16_storage_arithmetic": "fp16_arithmetic",
}


def stored(array, pack, precision):
    half = "storage" in precision or (pack == 4 and "packed" in precision)
    if pack == 4:
        array = array.reshape(*array.shape[:-2], -1, 4, array.shape[-1]).swapaxes(-1, -2)
    return np.ascontiguousarray(array, np.float16 if half else np.float32)


def features(mode):
    if "arithmetic" in mode.precision:
        yield "fp16_arithmetic"
    if mode.path == "image":
        yield "storage_images"
    elif "storage" in mode.precision:
        yield "fp16_storage"


def run(kernel, packs, trial):
    """`packs` gives the packing of each array, and the output comes last."""
    case, mode = trial.case, trial.mode
    arrays = {name: stored(case[name], pack, mode.precision) for name, pack in packs.items() if name in case}
    for name, array in arrays.items():
        if name + "_packed" in case:
            np.testing.assert_array_equal(array, case[name + "_packed"].astype(array.dtype))
    output, like = arrays.popitem()
    out = trial.guarded(like.shape, like.dtype)
    inputs = {name: trial.holding(array) for name, array in arrays.items()}
    getattr(kernels, kernel)(**inputs, **mode._asdict(), packed=True, out=out)
    result = out.numpy().swapaxes(-1, -2) if packs[output] == 4 else out.numpy()
    return {output: result.reshape(case[output].shape)}


RUNNERS = {
    kernel: Runner(
        functools.partial(run, kernel, packs),
        PRECISIONS,
        ("buffer", "image"),
        features,
        specialized=("fp32",),
        specialized_once=True,
    )
    for suffix, (first, second) in PACKS.items()
    for kernel, packs in (
        ("qk_cross" + suffix, {"q": first, "k": first, "mask": second, "scores": second}),
        ("qkv_cross" + suffix, {"probs": first, "v": second, "context": second}),
    )
}
