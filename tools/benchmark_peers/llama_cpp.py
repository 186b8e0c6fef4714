"""llama.cpp on its Vulkan back end, with flash attention, by its own benchmarks. They neither sample nor check."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial, cold_caches
from vkattn.bench.work import Inference, Work

_REPEATS = 3


class LlamaCppRunner:
    def __init__(self, programs: Path, device_name: str) -> None:
        self._programs = programs
        if device_name not in self._run("llama-bench", ["--list-devices"]):
            raise LookupError(f"llama.cpp in {programs} does not see {device_name}")
        self.description = f"llama.cpp on {device_name}"

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Inference)
        return [Trial(lambda _: self._seconds(work), 1, lambda: 0.0, once=True)]

    def release(self) -> None:
        """Its processes have ended."""

    def _seconds(self, work: Inference) -> float:
        model = ["-m", work.path, "-ngl", 999]
        if work.sequences > 1:
            context = work.sequences * (work.prompt + work.generated)
            batches = ",".join([str(work.sequences)] * (1 + _REPEATS))  # the first compiles
            sizes = ["-c", context, "-npp", work.prompt, "-ntg", work.generated, "-npl", batches]
            lines = self._run("llama-batched-bench", [*model, "-fa", "on", *sizes, "--output-format", "jsonl"])
            return float(
                statistics.median([json.loads(line)["t_tg"] for line in lines.split("\n") if "t_tg" in line][1:])
            )
        model += ["-fa", 1, "-o", "json"]
        if work.phase == "first token":
            with tempfile.TemporaryDirectory() as empty:
                start = time.perf_counter()
                self._run(
                    "llama-bench", [*model, "-p", work.prompt, "-n", 0, "-r", 1, "--no-warmup"], cold_caches(empty)
                )
                return time.perf_counter() - start
        sizes = ["-p", 0, "-d", work.prompt] if work.phase == "generate" else ["-p", work.prompt]
        [result] = json.loads(self._run("llama-bench", [*model, *sizes, "-n", work.generated, "-r", _REPEATS]))
        return float(statistics.median(result["samples_ns"])) / 1e9

    def _run(self, program: str, arguments: Sequence[object], variables: Mapping[str, str] | None = None) -> str:
        if not (self._programs / program).is_file():
            raise LookupError(f"{self._programs} has no {program}; pass --ggml-libs")
        command = [str(self._programs / program), *map(str, arguments)]
        done = subprocess.run(command, env={**os.environ, **(variables or {})}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr[-200:]}")
        return done.stdout
