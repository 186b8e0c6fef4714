"""`vkattn check`."""

import json

import numpy as np
import pytest
from command_line import vkattn_command

import vkattn
from vkattn.check.run import cases_for
from vkattn.cli.shader_catalog import GROUPS
from vkattn.compiler.library import load_module
from vkattn.ops.attention.plan.routes import attention_kernels
from vkattn.ops.linear.formats import BLOCK_FORMATS
from vkattn.ports.ggml.random_weights import random_weights
from vkattn.ports.mnn import matmul

once = pytest.mark.once


def without_slow_repeats(device, only):
    """A software driver compiles for seconds per case. Each kernel stays, with a few weight formats."""
    formats = {"linear matvec": ("Q4_K", "F32"), "linear matvec_subgroups": ("Q6_K", "F16"), "linear auto": ()}
    formats |= {"linear tiled": ("Q5_K", "Q5_K, split rows", "Q5_1"), "linear coopmat_shared": ("Q8_0",)}
    kept = formats | {"attention coopmat": ("float16, options",), "KVCache": ("float32", "float16, layers with RoPE")}
    kept |= {"attention portable": ("float32, options", "q8_0 cache")}
    kept |= {"attention decode": ("float32, pages", "float32, documents", "float32, packed, functions")}
    kept |= dict.fromkeys(["qk_cross_pack4", "qkv_cross_pack4"], ("fp32, buffer",))
    return [case for case in cases_for(device, only) if case.variant in kept.get(case.kernel, [case.variant])]


@once
@pytest.mark.timeout(900)
def test_everything_passes_and_every_supported_shader_runs(device, monkeypatch):
    if device.capabilities.type == "software":
        monkeypatch.setattr("vkattn.cli.check.cases_for", without_slow_repeats)
    ran, dispatch = set(), vkattn.Device.dispatch
    monkeypatch.setattr(
        vkattn.Device, "dispatch", lambda self, it: ran.add(it.kernel.module.name) or dispatch(self, it)
    )
    status, out, _ = vkattn_command("check", "--json")
    report = json.loads(out)
    assert [result for result in report["results"] if not result["passed"]] == []
    assert (status, report["passed"], report["device"]["name"]) == (0, True, device.name)

    bundled = [variant.name for variants in GROUPS.values() for variant in variants]
    usable = {name for name in bundled if load_module(name).features <= device.capabilities.features}
    # These belong to the benchmark and the back ends, or run once per driver.
    apart = ("matrix_units", "plain_read", "move_", "matrix_order")
    if device.capabilities.type == "software":
        apart += ("linear_coopmat_direct", "linear_coopmat_matvec")  # no plan uses them there
    shaders = {name.split(".")[0] for name in usable if not name.startswith(apart)}
    assert shaders - {name.split(".")[0] for name in ran} == set()


def test_the_cases_follow_what_a_device_supports(device, make_device):
    names = {case.kernel for case in cases_for(device)}
    assert {f"attention {route}" for route in attention_kernels(device.capabilities)} <= names
    assert set(vkattn.kernels.__all__) - names == {"staged_attention"}  # the "staged" route runs its pipelines
    bare = [f"{case.kernel} {case.variant}" for case in cases_for(make_device(without=device.capabilities.features))]
    assert not [name for name in bare for word in ("coopmat", "image", "storage", "arithmetic") if word in name]


def test_the_table_is_markdown_with_the_device_and_the_driver(device):
    status, out, err = vkattn_command("check", "--only", "rearrange_q, transpose_32_16")
    assert (status, err) == (0, "")
    assert device.name in out and device.capabilities.driver in out and "\x1b" not in out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|")]
    assert [row[0] for row in rows[2:]] == ["transpose_32_16", "rearrange_qkv", "rearrange_q"]
    assert rows[4] == ["rearrange_q", "2/2", "float32", "0.0e+00", "0", "ok"]


@once
def test_a_terminal_gets_a_progress_bar_on_standard_error(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = vkattn_command("check", "--only", "rearrange_v", "--json")
    assert "1/2" in err and "rearrange_v: float16" in err
    assert len(json.loads(out)["results"]) == 2


def lose_the_device(result, device):
    device.close()
    raise vkattn.DeviceLostError("the driver\nreset")


@once
@pytest.mark.parametrize(
    ("spoil", "failure"),
    [
        (lambda result, device: result * 1.01, "error 1.0e-02, limit 1e-05"),
        (lambda result, device: result * np.nan, "NaN or infinity"),
        (lose_the_device, "DeviceLostError: the driver reset"),
    ],
)
def test_a_mismatch_fails_the_command_and_the_rest_still_runs(monkeypatch, spoil, failure):
    kernel = vkattn.kernels.matmul_qk_decode

    def spoilt_in_fp32(query, *arguments, **options):
        result = kernel(query, *arguments, **options)
        return spoil(result, options["device"]) if query.dtype == np.float32 else result

    monkeypatch.setattr(matmul, "matmul_qk_decode", spoilt_in_fp32)
    status, out, _ = vkattn_command("check", "--only", "matmul_qk_decode")
    assert status == 1 and f"- FAILED matmul_qk_decode (float32): {failure}" in out and "1 of 2 checks failed" in out
    status, out, _ = vkattn_command("check", "--only", "matmul_qk_decode", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (status, report["passed"], [each["passed"] for each in report["results"]]) == (1, False, [False, True])


@once
def test_a_family_that_failed_its_self_test_fails_the_check(monkeypatch):
    monkeypatch.setattr("vkattn.core.self_test.passes", lambda device, family, check: False)
    status, out, _ = vkattn_command("check", "--only", "attention decode")
    assert status == 1 and "failed its self-test" in out


@once
def test_an_unknown_kernel_is_an_error_and_not_an_empty_pass():
    status, out, err = vkattn_command("check", "--only", "flash")
    assert (status, out) == (1, "") and "'flash'" in err and "attention portable" in err


@once
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_the_known_weights_are_what_gguf_decodes(format):
    gguf = pytest.importorskip("gguf")
    known = random_weights(format, 3, 512)
    decoded = gguf.quants.dequantize(known.blocks.reshape(3, -1), gguf.GGMLQuantizationType[format])
    np.testing.assert_allclose(known.values, decoded, rtol=1e-6, atol=1e-9)
