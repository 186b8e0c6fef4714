"""The benchmark's whole models, by the wall clock in Python, with sampling."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import vkattn
from vkattn.bench.subject import Trial, cold_caches
from vkattn.bench.work import Inference
from vkattn.errors import VkattnError
from vkattn.models.model import DEFAULT_CONTEXT
from vkattn.runtime.device import Device

_TEMPERATURE = 0.8
_FIRST_TOKEN = "import sys, vkattn; next(vkattn.models.load(sys.argv[1], device=int(sys.argv[2])).tokens([1] * {}, 1))"


def inference_trial(device: Device, work: Inference) -> Trial:
    """`device` serves this work alone, so that its peak memory is the model's."""
    if work.phase == "first token":
        return Trial(lambda _: _first_token_seconds(device.index, work), 1, lambda: 0.0, once=True)
    model = vkattn.models.load(work.path, max(work.prompt + work.generated + 1, DEFAULT_CONTEXT), device=device)
    prompts = np.random.default_rng(0).integers(model.vocabulary_size, size=(work.sequences, work.prompt)).tolist()
    generates = work.phase == "generate"

    def once() -> float:
        start = time.perf_counter()
        steps = model.tokens(prompts, 1 + work.generated, _TEMPERATURE, seed=0, reuse=generates and len(prompts) == 1)
        next(steps)
        if generates:  # the prompt is not counted
            start = time.perf_counter()
            assert len(list(steps)) == work.generated
        return time.perf_counter() - start

    def error() -> float:
        """1 unless the replayed graphs pick tokens that plain calls find the likeliest too, or as good as that."""
        prompt = prompts[0][:8]
        drawn = list(model.tokens(prompt, 4))
        logits = model.logits(prompt + drawn[:-1])[-len(drawn) :]
        shortfall = logits.max(axis=1) - logits[range(len(drawn)), drawn]
        return float(not (shortfall <= 0.02 * logits.std(axis=1)).all())

    once()
    return Trial(lambda rounds: sum(once() for _ in range(rounds)), 1, error, "", device.statistics().peak_bytes)


def _first_token_seconds(index: int, work: Inference) -> float:
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", _FIRST_TOKEN.format(work.prompt), work.path, str(index)]
        start = time.perf_counter()
        done = subprocess.run(command, env={**os.environ, **cold_caches(empty)}, capture_output=True, text=True)
        if done.returncode:
            raise VkattnError(done.stderr.strip().rpartition("\n")[2])
        return time.perf_counter() - start
