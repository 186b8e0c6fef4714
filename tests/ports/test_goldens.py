"""Runs every file under tests/goldens, by its `meta`, in each precision, path and way of passing sizes."""

import numpy as np
import pytest
from device_features import needs
from golden_runners import GOLDENS, Case, Trial, all_runners, golden_files

from vkattn.ports.ncnn import calls, steps

RUNNERS = all_runners()


def trials():
    for path in golden_files():
        name = path.relative_to(GOLDENS).with_suffix("").as_posix()
        try:
            runner = RUNNERS[Case(path).kernel]
        except Exception:  # The test meets the same fault, and fails for this file alone.
            yield pytest.param(path, None, id=name)
            continue
        for mode in runner.modes():
            marks = [pytest.mark.once] if mode.specialize and runner.specialized_once else []
            yield pytest.param(path, mode, id=f"{name}-{mode}", marks=marks)


@pytest.mark.parametrize(("path", "mode"), list(trials()))
def test_golden(device, path, mode):
    case = Case(path)
    assert case.kernel in RUNNERS, f"no runner knows the kernel {case.kernel!r}"
    runner = RUNNERS[case.kernel]
    needs(device, *runner.features(mode))
    trial = Trial(device, case, mode)
    with np.errstate(over="ignore"):  # fp32's lowest value becomes -inf as fp16
        results = runner.run(trial)
        for name in case.meta["outputs"]:
            trial.compare(name, results[name], case.meta["tolerance"][runner.precisions[mode.precision]])
    trial.check_guards()


def test_a_file_of_an_unknown_kernel_fails(device, tmp_path):
    np.savez(tmp_path / "case.npz", meta='{"kernel": "unheard_of", "params": {}}')
    with pytest.raises(AssertionError, match="no runner knows"):
        test_golden(device, tmp_path / "case.npz", None)


def test_the_golden_files_are_there():
    assert len(golden_files()) >= 166


@pytest.mark.parametrize("element", [-1, 3])
def test_a_write_beside_an_output_is_noticed(device, element):
    trial = Trial(device, Case(golden_files()[0]), None)
    output = trial.guarded((3,), np.float32)
    trial.check_guards()
    device.upload(output.buffer, (output.offset + element) * 4, np.zeros(1, np.float32), output.dtype)
    with pytest.raises(AssertionError, match="outside an array"):
        trial.check_guards()


@pytest.mark.once
@pytest.mark.parametrize(
    ("kernel", "launcher"), [("qk_cross_pack1to4", "launch_qk"), ("qkv_cross_pack4", "launch_qkv")]
)
def test_the_blocked_variants_give_the_goldens_too(device, monkeypatch, kernel, launcher):
    blocked = getattr(steps, f"{launcher}_blocked")
    monkeypatch.setattr(calls, launcher, lambda *arguments: blocked(*arguments[:-1]))
    mode = next(mode for mode in RUNNERS[kernel].modes() if (mode.precision, mode.path) == ("fp32", "buffer"))
    paths = sorted((GOLDENS / kernel).glob("*.npz"))
    with device.profile() as profile:
        for path in paths:
            test_golden(device, path, mode)
    assert sum("blocked" in record.kernel for record in profile.records) == len(paths) > 0
