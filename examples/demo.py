"""Attention on real activations: layer 12 of SmolLM2-135M-Instruct, reading 137 tokens."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

import vkattn

FP16_TOLERANCE = 1e-3

data = np.load(Path(__file__).resolve().parent.parent / "tests" / "data" / "smollm2_prefill.npz")
options = {"causal": bool(data["causal"]), "scale": float(data["scale"])}

device = vkattn.default_device()
q, k, v = (vkattn.to_device(data[name], device) for name in "qkv")

# The first call also compiles the pipeline.
result = vkattn.attention(q, k, v, **options).numpy()
error = np.linalg.norm(result - data["expected"].astype(np.float64)) / np.linalg.norm(data["expected"])

with device.profile() as profile:
    vkattn.attention(q, k, v, **options)

seconds = []
for _ in range(9):
    start = time.perf_counter()
    vkattn.attention(q, k, v, **options)
    device.synchronize()  # calls on Tensors do not wait
    seconds.append(time.perf_counter() - start)

print(f"input   SmolLM2 layer 12: q {q.shape}, k and v {k.shape}, {result.dtype}")
print(f"device  {device.name}")
print(f"kernel  {', '.join(dict.fromkeys(record.kernel for record in profile.records))}")
print(f"time    {statistics.median(seconds) * 1e3:.3f} ms (median of {len(seconds)} calls)")
print(f"error   {error:.1e} (relative L2, against PyTorch in float64)")

if not error <= FP16_TOLERANCE:
    sys.exit(f"The error is above {FP16_TOLERANCE}.")
