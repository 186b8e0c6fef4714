"""Choosing, restricting and opening a device."""

import copy
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import vkattn
from vkattn.core.copy import fill
from vkattn.runtime.capabilities import FEATURES
from vkattn.runtime.process import list_capabilities
from vkattn.runtime.selection import choose


@pytest.fixture
def machine():
    kinds = {"llvmpipe (LLVM 15.0.6)": "software", "Intel Xe": "integrated", "NVIDIA RTX 4090": "discrete"}
    return [dataclasses.replace(list_capabilities()[0], name=name, type=kind) for name, kind in kinds.items()]


@pytest.mark.once
@pytest.mark.parametrize(
    ("selector", "index"), [(None, 2), ("", 2), (0, 0), (np.int64(1), 1), ("1", 1), ("LLVM", 0), ("4090", 2), ("i", 2)]
)
def test_selector_is_an_index_or_part_of_a_name(machine, selector, index):
    assert choose(machine, selector) == index


@pytest.mark.once
def test_integrated_comes_before_software(machine):
    assert choose(machine[:2], None) == 1


@pytest.mark.once
@pytest.mark.parametrize("selector", [3, -1, "5", 4090, "radeon"])
def test_selector_that_matches_nothing_lists_the_devices(machine, selector):
    with pytest.raises(vkattn.NoDeviceError, match="1: Intel Xe"):
        choose(machine, selector)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"selector": 1.5}, "selector"),
        ({"selector": True}, "selector"),
        ({"backend": "cuda"}, "backend"),
        ({"limits": {"threads": 1}}, "threads"),
        ({"limits": {"shared_bytes": 0}}, "shared_bytes"),
        ({"without": ["fp8"]}, "fp8"),
    ],
)
def test_bad_argument_is_named(arguments, named):
    with pytest.raises(vkattn.InvalidArgumentError, match=named):
        vkattn.Device(**arguments)


@pytest.mark.once
def test_environment_gives_the_defaults(monkeypatch, make_device):
    monkeypatch.setenv("VKATTN_DEVICE", "no such card")
    with pytest.raises(vkattn.NoDeviceError, match="no such card"):
        vkattn.Device()
    assert make_device(0).index == 0
    monkeypatch.setenv("VKATTN_BACKEND", "metal")
    with pytest.raises(vkattn.InvalidArgumentError, match="VKATTN_BACKEND"):
        vkattn.Device(0)


def test_capabilities_are_consistent(device):
    capabilities = device.capabilities
    assert capabilities.features <= FEATURES
    assert bool(capabilities.matrix_shapes) == ("cooperative_matrix" in capabilities.features)
    assert capabilities.subgroup_size_range[0] <= capabilities.subgroup_size <= capabilities.subgroup_size_range[1]
    assert (capabilities.limits.loop_iterations == 65_535) == ("llvmpipe" in device.name)
    if "SwiftShader" in device.name:
        assert not capabilities.features & {"fp16_storage", "fp16_arithmetic", "int8_storage"}


def test_limits_are_only_lowered_and_features_dropped(device, make_device):
    limits = {"shared_bytes": 16_384, "workgroup_count": 7, "workgroup_invocations": 10**6}
    small = make_device(limits=limits, without=["fp16_storage"])
    assert small.capabilities.limits.shared_bytes == 16_384
    assert small.capabilities.limits.workgroup_count == (7, 7, 7)
    assert small.capabilities.limits.workgroup_invocations == device.capabilities.limits.workgroup_invocations
    assert not small.capabilities.matrix_shapes
    with pytest.raises(vkattn.UnsupportedError, match="the test needs cooperative_matrix"):
        small.require(["cooperative_matrix"], "the test")


@pytest.mark.once
def test_tensors_refuse_to_be_copied(device):
    with pytest.raises(vkattn.UnsupportedError, match="numpy"):
        copy.deepcopy(vkattn.to_device(np.zeros(1), device))


FIRST_CALL = """
import vkattn
try:
    vkattn.to_device([1.0])
except vkattn.NoDeviceError as error:
    print(error)
"""
NO_LOADER = """
import sys

class NoLoader:
    def find_spec(self, name, *rest):
        if name == "vulkan":
            raise OSError("Cannot find Vulkan SDK version")

sys.meta_path.insert(0, NoLoader())
"""


@pytest.mark.once
def test_no_driver_says_what_to_install(run_python, tmp_path):
    absent = str(tmp_path / "absent.json")
    assert "apt install" in run_python(
        FIRST_CALL, VK_DRIVER_FILES=absent, VK_ICD_FILENAMES=absent, VKATTN_VALIDATION=""
    )


@pytest.mark.once
def test_no_loader_says_what_to_install(run_python):
    assert "libvulkan1" in run_python(NO_LOADER + FIRST_CALL)


@pytest.mark.gpu
def test_pipeline_statistics(vulkan_only, make_device, monkeypatch):
    monkeypatch.setenv("VKATTN_PIPELINE_STATISTICS", "1")
    device = make_device()
    if "VK_KHR_pipeline_executable_properties" not in device.dispatcher.context.physical.extensions:
        pytest.skip("the driver lacks VK_KHR_pipeline_executable_properties")
    with device.capture() as graph:
        fill(vkattn.Tensor.empty(device, (64,), np.dtype(np.float32)), 1)
    assert any(device.dispatcher.pipeline_statistics(graph._dispatches[0].kernel).values())


@pytest.mark.once
def test_every_vulkan_name_in_the_source_exists():
    """Some are reached only on drivers that the tests do not run on."""
    from vkattn.runtime.vulkan import api

    source = "".join(file.read_text() for file in Path(api.__file__).parent.glob("*.py"))
    names, functions = set(re.findall(r"\bvk\.(\w+)", source)), set(re.findall(r"\.(vk[A-Z]\w+)", source))
    assert len(names) > 50 and len(functions) > 30
    assert [name for name in names if not hasattr(api.vk, name)] == []
    assert {f"PFN_{function}" for function in functions} <= set(api.ffi.list_types()[0])
