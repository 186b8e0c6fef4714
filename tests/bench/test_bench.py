"""The benchmark: its rows, its arithmetic, its isolation of faults, the commands and tuning."""

import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import bench_subjects
import numpy as np
import pytest
from language_models import shaders_ran, transformers_or_skip
from rich.console import Console
from typer.testing import CliRunner

import vkattn
from vkattn import reference
from vkattn.bench import data, functions, report, run, suite, timing, tune
from vkattn.bench.generation import generation_trial
from vkattn.bench.operands import attention_operands
from vkattn.bench.ours import OurRunner
from vkattn.bench.packed import packed_operands
from vkattn.bench.results import Results
from vkattn.bench.sizes import LARGE, SIZES, TINY
from vkattn.bench.subject import Subject
from vkattn.bench.suite import Job, Pair, Row
from vkattn.bench.work import Attention, Flex, Linear
from vkattn.cli import app
from vkattn.core import tuning
from vkattn.ops.attention.plan import portable

pytestmark = pytest.mark.once


def made_up_results(seconds=lambda job: 1e-3 if job.subject.startswith(suite.VKATTN) else 1.5e-3):
    groups = suite.select_rows(LARGE)
    jobs = suite.jobs_of(groups)
    results = run.blank_results("A card", "its driver", LARGE, groups, jobs)
    for job in jobs:
        measurement = results.measurements[job.key]
        measurement.samples, measurement.error, measurement.failure = [seconds(job)] * 3, 1e-4, None
    return results


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_every_job_has_its_own_key_and_whole_turns_of_its_copies(sizes):
    jobs = suite.jobs_of(suite.select_rows(sizes))
    assert len({job.key for job in jobs}) == len(jobs)
    assert all(sizes.calls(job.work) % sizes.copies(job.work) == 0 for job in jobs)


def test_the_prefill_set():
    works = {job.work for job in suite.jobs_of(suite.select_rows(LARGE, ["prefill"]))}
    assert len(works) == 12
    assert {(work.batch * work.q_len, work.heads * work.head_dim) for work in works} == {(16384, 2048)}


def test_costs_and_rotation():
    assert Attention(1, 32, 32, 4096, 4096, 128).cost.flops == 4 * 32 * 4096**2 * 128
    assert Attention(1, 32, 32, 4096, 4096, 128, causal=True).cost.flops == 2 * 32 * 4096**2 * 128
    assert Attention(1, 32, 8, 1, 32768, 128).cost.nbytes == (128 << 20) + 16384
    weights = Linear("Q5_K", 4096, 14336, 1)
    assert (weights.cost.nbytes, LARGE.copies(weights)) == (40_370_176, 7)


@pytest.mark.parametrize("options", [{"causal": True, "window": 5}, {"padded": True}])
def test_the_check_passes_the_right_result_only(options):
    work = Attention(2, 4, 2, 40, 40, 8, **options)
    q, k, v, error = data.attention_data(work)
    window = (4, 0) if work.causal else None
    right = reference.attention(q, k, v, causal=work.causal, window=window, kv_lens=work.visible_keys)
    assert error(right) < 1e-12
    assert error(reference.attention(q, k, v, causal=work.causal)) > 0.05
    right[-1, -1, -1, -1] = np.nan
    assert error(right) == np.inf


@pytest.mark.parametrize("options", [{"keys": "paged"}, {"keys": "q8_0"}, {"layout": "bshd", "padded": True}])
def test_operands_are_wrong_until_the_call(device, options):
    work = Attention(2, 4, 1, 1, 32, 32, **options)
    operands = attention_operands(device, work, 2)
    assert operands.error() == np.inf
    operands.call(1)
    assert operands.error() < data.tolerance(work)


def test_the_packed_rows_have_their_stated_sizes():
    prompts, _, mixed, apart = (job.work for job in suite.jobs_of(suite.select_rows(LARGE, ["packed"])))
    assert (sum(prompts.q_lens), min(prompts.q_lens), max(prompts.q_lens)) == (16384, 16, 4096)
    assert mixed.q_lens == (512, *[1] * 63) and apart == replace(mixed, apart=True)
    assert (prompts.heads, prompts.kv_heads, prompts.head_dim) == (32, 8, 128)


@pytest.mark.parametrize(
    "work",
    [
        *dict.fromkeys(job.work for job in suite.jobs_of(suite.select_rows(TINY, ["packed"]))),
        Flex("documents", 4, 1, 64, 32),
        Flex("ALiBi", 4, 1, 64, 32, first_call=True),
    ],
    ids=lambda work: work.name,
)
def test_packed_sequences_and_functions_are_wrong_until_the_call(device, work):
    if isinstance(work, Flex) and work.first_call:
        trial = functions.first_call_trial(device, work)
        call, error = trial.run, trial.error
    else:
        call, _, error = (functions.flex_operands if isinstance(work, Flex) else packed_operands)(device, work, 2)
    assert error() > 0.03
    call(1)
    assert error() < data.tolerance(work)


@pytest.mark.parametrize("function", ["documents", "window", "ALiBi", "softcap"])
def test_the_functions_mean_the_same_to_flex_attention_and_the_check_needs_them(function):
    from flex_cases import eager, flex, torch

    work = Flex(function, 4, 1, 64, 32, dtype="float32")
    *inputs, error = functions.flex_data(work)
    score_mod, mask_mod = functions.functions_of(work, torch, torch.from_numpy).values()
    blocks = flex.create_block_mask(mask_mod, None, None, 64, 64, "cpu")
    assert error(eager(*map(torch.from_numpy, inputs), score_mod, blocks, enable_gqa=True)[0].numpy()) < 1e-5
    assert error(reference.attention(*inputs, causal=True)) > 0.03


def test_samples_follow_a_warm_up_and_are_per_round():
    spent = []

    def speeding_up(rounds):
        spent.append(rounds * (5e-3 if sum(spent) < 0.9 else 1e-3))
        return spent[-1]

    assert timing.sample(speeding_up, 1.0, 0.03) == pytest.approx([1e-3] * 5)


def test_only_an_idle_device_gets_the_long_warm_up(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(timing.time, "monotonic", lambda: now[0])
    clock = timing.Clock(timing.GPU_PACE)
    assert clock.warm_seconds() == 1.0
    clock.mark_busy()
    assert clock.warm_seconds() == 0.1
    now[0] += 0.2
    assert clock.warm_seconds() == 1.0


def test_ratios_meet_or_miss_their_floors_and_goals():
    def seconds(job):
        if job.subject == suite.GGML_KHR and "decode" in job.key:
            return 1.05e-3
        return 2.5e-3 if "plain step" in job.key else 1e-3 if job.subject.startswith(suite.VKATTN) else 1.5e-3

    results = made_up_results(seconds)
    results.measurements["ncnn: prefill 1x4096 32:32 heads D128 float32 whole call"].failure = "WRONG"
    table = report.markdown(results)
    for line in (
        "| Geometric mean |  | FlashAttention-2 |  | 1.50× | 0.9× | 1.15× | meets goal |",
        "| D 128, 4,096 | 550 TFLOP/s | ggml | 367 TFLOP/s | 1.50× | 1.2× | 1.6× | meets floor |",
        "| 1 × 32,768 | 1.00 ms | ggml, KHR matrices only | 1.05 ms | 1.05× | 1.1× |  | MISSES FLOOR |",
        "| Length 4,001 against plain | 525 TFLOP/s | vkattn | 550 TFLOP/s | 0.95× | 0.75× | 0.95× | meets goal |",
        "| Window of 1,024 against causal | 1.00 ms | vkattn | 1.00 ms | 1.00× | 4× | 7× | MISSES FLOOR |",
        "| Plain step against a bare submit | 2.50 ms | vkattn | 1.00 ms | 2.50× |  | ≤ 2× | misses goal |",
        "| NumPy in and out, fp32 | 1.00 ms | ncnn | wrong |  | 2× | 4× | no result |",
    ):
        assert line in table


def test_the_tables_and_the_chart_are_redrawn_from_the_json(tmp_path):
    pytest.importorskip("matplotlib")
    results = made_up_results()
    results.save(tmp_path / "old.json")
    assert (
        CliRunner().invoke(app, ["bench", "--redraw", str(tmp_path / "old.json"), "-o", str(tmp_path)]).exit_code == 0
    )
    assert (tmp_path / "results.md").read_text("utf-8") == report.markdown(results)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--only", "decoding"], "no group 'decoding'"),
        (["--size", "huge"], "--size"),
        (["--redraw", __file__], "not a"),
    ],
)
def test_wrong_options_are_named(arguments, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


def test_a_fault_costs_one_job(device, tmp_path):
    works = [Linear(format, 4, 256, 1) for format in ("Q5_K", "Q4_K", "Q6_K", "Q5_1", "Q8_0", "F16")]
    rows = [Row("", (Pair(Job("scripted", work), (Job("absent", work),)),)) for work in works]
    subjects = [
        Subject("scripted", bench_subjects.Scripted, {"SCRIPTED_SECONDS": "0.25"}),
        Subject("absent", bench_subjects.absent),
    ]
    run.run(device.index, TINY, {"made up": rows}, subjects, tmp_path, Console(file=io.StringIO()), 3)
    results = Results.load(tmp_path / "results.json")
    best, refused, wrong, crashed, hung, last = (results.measurements[f"scripted: {work.name}"] for work in works)
    assert (best.failure, best.way, best.seconds) == (None, "fast", pytest.approx(2e-3))
    assert refused.failure == "ValueError: no such kernel"
    assert wrong.failure.startswith("WRONG")
    assert (crashed.failure, hung.failure) == ("its process crashed", "no answer in 3 s")
    assert (last.failure, last.seconds) == (None, 0.25)
    assert results.subjects["absent"] == "absent (ImportError: no such library)"


def test_the_tool_times_and_checks_vkattn_and_names_an_absent_peer(tmp_path):
    tool = Path(__file__).parents[2] / "tools" / "benchmark.py"
    options = ["--size", "tiny", "--only", "decode,step", "--peers", "ggml", "--ggml-libs", str(tmp_path)]
    command = [sys.executable, str(tool), *options, "-o", str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ggml is absent" in done.stdout
    measured = json.loads((tmp_path / "results.json").read_text())["measurements"]
    ours = [each for each in measured.values() if each["subject"] == suite.VKATTN]
    assert len(ours) == 10
    assert all(each["failure"] is None and min(each["samples"]) > 0 for each in ours)


def test_generation_is_checked_against_eager_and_runs_on_the_device(device):
    transformers_or_skip()
    trial = generation_trial(TINY.generation, "vkattn", vkattn.integrations.transformers.DeviceCache)
    assert 0 < trial.error() < 1e-4
    with shaders_ran(at_least=TINY.generation.layers * TINY.generation.generated):
        assert trial.run(1) > 0


def test_the_limits_are_checked_and_peak_memory_is_that_of_one_work(device):
    runner = OurRunner(device.index)
    for job in suite.jobs_of(suite.select_rows(TINY, ["limits"])):
        if job.subject == suite.LIMIT and (job.work.name == "plain read" or device.capabilities.matrix_shapes):
            assert runner.prepare(job.work, TINY)[0].error() < 1e-4
    for keys in (163_840, 40_960):  # enough to dwarf the 1 MiB through which a GPU's splits merge
        work = Attention(1, 4, 1, 1, keys, 32, timing="peak memory")
        (trial,) = runner.prepare(work, TINY)
        assert work.cost.nbytes <= trial.peak_bytes < 1.5 * work.cost.nbytes
    runner.release()


@pytest.mark.parametrize(
    "work", [Attention(1, 4, 1, 1, 64, 32, keys="cache"), Linear("Q8_0", 64, 256, 1)], ids=["attention", "linear"]
)
def test_tuning_stores_the_fastest_right_candidate(make_device, monkeypatch, tmp_path, work):
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    # A software device is offered one tiling only.
    shapes = ((32, 2), (32, 1), (64, 1))
    monkeypatch.setattr(
        portable, "decode_tilings", lambda _, heads: [portable.decode_tiling(heads, *s, 4) for s in shapes]
    )
    device = make_device()
    key, choices = tune.candidates(device, work)
    choices = choices[:3]
    assert len(choices) > 1
    monkeypatch.setattr(tune, "candidates", lambda device, work: (key, choices))
    pipelines = []

    def later_is_faster(device, calls, copies):
        for call in calls:
            with device.profile() as profile:
                call(0)
            pipelines.append([(record.kernel, record.constants, record.grid) for record in profile.records])
        return [1 / (1 + index) for index in range(len(calls))]

    monkeypatch.setattr(tune, "time_calls", later_is_faster)
    assert tune.tune_works(device, [work], TINY, print) == {key: choices[-1]}
    assert pipelines[0] != pipelines[-1]
    assert tuning.lookup(make_device(), key) == choices[-1]

    # The fastest now writes nothing.
    call = tune.call_with
    monkeypatch.setattr(tune, "call_with", lambda *given: None if given[2] == choices[-1] else call(*given))
    assert tune.tune_works(device, [work], TINY, print) == {key: choices[-2]}


def test_time_calls_tells_more_work_from_less(device):
    small, large = (attention_operands(device, Attention(1, 4, 1, 1, keys, 32), 1) for keys in (16, 1 << 17))
    short, long = timing.time_calls(device, [small.call, large.call])
    assert 0 < short < long
