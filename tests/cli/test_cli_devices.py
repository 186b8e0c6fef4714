"""`vkattn.devices()` and `vkattn devices`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from command_line import vkattn_command

import vkattn


def test_devices_describes_the_device_that_its_index_opens(device):
    info = vkattn.devices()[device.index]
    found = device.capabilities
    assert isinstance(info, vkattn.DeviceInfo)
    assert (info.index, info.name, info.type, info.driver) == (device.index, found.name, found.type, found.driver)
    assert info.limits.shared_bytes == found.limits.shared_bytes
    assert "portable" in info.kernels
    assert ("coopmat" in info.kernels) == ("cooperative_matrix" in info.features)


@pytest.mark.once
def test_every_listed_kernel_runs(device):
    zeros, ones = np.zeros((1, 1, 4, 16), np.float16), np.ones((1, 1, 4, 16), np.float16)
    for kernel in vkattn.devices()[device.index].kernels:
        np.testing.assert_array_equal(vkattn.attention(zeros, zeros, ones, kernel=kernel), ones, err_msg=kernel)


@pytest.mark.once
def test_the_command_prints_text_and_json():
    text, found = vkattn_command("devices").out, json.loads(vkattn_command("devices", "--json").out)
    for info, entry in zip(vkattn.devices(), found, strict=True):
        assert f"{info.index}: {info.name}" in text and ", ".join(info.kernels) in text
        assert (entry["name"], tuple(entry["kernels"])) == (info.name, info.kernels)
        assert entry["limits"]["buffer_range"] == info.limits.buffer_range


@pytest.mark.once
def test_without_a_driver_the_command_says_what_to_install(tmp_path):
    no_driver = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "absent.json"))
    command = [sys.executable, "-m", "vkattn", "devices"]
    done = subprocess.run(command, env=os.environ | no_driver, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stdout
    assert "install" in done.stderr.lower() and "Traceback" not in done.stderr


def test_version():
    assert vkattn_command("--version")[:2] == (0, f"vkattn {vkattn.__version__}\n")
