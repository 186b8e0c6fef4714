"""What is remembered on disk, and the pipeline cache."""

import dataclasses
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkattn
from vkattn.core.copy import dense
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vkattn.runtime import disk_cache

PIPELINES = "pipelines.bin"


@pytest.fixture
def capabilities(device, tmp_path, monkeypatch):
    """With an empty cache folder."""
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path / "cache"))
    return device.capabilities


def compute(device, dtype=FLOAT16):
    assert (dense(vkattn.to_device(np.full(6, 3, FLOAT32), device), dtype).numpy() == 3).all()


def compute_on_a_new_device():
    with vkattn.Device() as device:
        compute(device)


def is_valid(capabilities):
    header = struct.pack("<4I", 32, 1, capabilities.vendor_id, capabilities.device_id)
    return (disk_cache.read_bytes(capabilities, PIPELINES) or b"").startswith(header)


@pytest.mark.once
def test_files_belong_to_one_driver_version(capabilities):
    assert disk_cache.write_json(capabilities, "a.json", {"tile": 4})
    assert disk_cache.write_bytes(capabilities, "a.bin", b"data")
    assert disk_cache.read_json(capabilities, "a.json") == {"tile": 4}
    assert disk_cache.read_bytes(capabilities, "a.bin") == b"data"
    updated = dataclasses.replace(capabilities, driver="newer")
    assert disk_cache.read_json(updated, "a.json") == {}
    assert disk_cache.read_bytes(updated, "a.bin") is None


@pytest.mark.once
@pytest.mark.parametrize("contents", [b"", b'{"tile": ', b"[1]", b"\xff\xfe\x00"])
def test_damaged_json_reads_as_empty(capabilities, contents):
    disk_cache.write_json(capabilities, "a.json", {})
    disk_cache.path(capabilities, "a.json").write_bytes(contents)
    assert disk_cache.read_json(capabilities, "a.json") == {}


def test_stored_pipelines_are_handed_to_the_driver(vulkan_only, capabilities, make_device):
    compute_on_a_new_device()
    device, sizes = make_device(), []
    calls = device.dispatcher.context.calls
    create = calls.vkCreatePipelineCache
    calls.vkCreatePipelineCache = lambda *arguments: sizes.append(arguments[1].initialDataSize) or create(*arguments)
    compute(device)
    assert sizes == [len(disk_cache.read_bytes(capabilities, PIPELINES))]


@pytest.mark.parametrize("damage", ["truncated", "flipped", "foreign"])
def test_damaged_pipeline_cache_is_rebuilt(vulkan_only, capabilities, damage):
    compute_on_a_new_device()
    file = disk_cache.path(capabilities, PIPELINES)
    stored = file.read_bytes()
    if damage == "foreign":
        disk_cache.write_bytes(capabilities, PIPELINES, struct.pack("<4I", 32, 1, 0x1234, 0x5678) + b"\xff" * 200)
    else:
        file.write_bytes(stored[:-9] if damage == "truncated" else stored[:-1] + bytes([stored[-1] ^ 1]))
    assert not is_valid(capabilities)
    compute_on_a_new_device()
    assert is_valid(capabilities)


@pytest.mark.parametrize("blocked", ["folder", "file"])
def test_unwritable_cache_is_ignored(capabilities, blocked):
    """Permissions do not stop root, so a file stands where the folder should, or the other way round."""
    file = disk_cache.path(capabilities, PIPELINES)
    if blocked == "folder":
        file.parents[1].touch()
    else:
        file.mkdir(parents=True)
    compute_on_a_new_device()
    assert not disk_cache.write_bytes(capabilities, PIPELINES, b"data")
    assert blocked == "folder" or list(file.parent.iterdir()) == [file]


@pytest.mark.once
def test_two_processes_share_a_cache(vulkan_only, capabilities, run_python):
    source = """
        import numpy as np, vkattn
        from vkattn.core.copy import dense
        for _ in range(8):
            with vkattn.Device() as device:
                assert (dense(vkattn.to_device(np.full(6, 3.0), device), np.dtype("{}")).numpy() == 3).all()
    """
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_python, [source.format("float16"), source.format("bfloat16")]))
    assert is_valid(capabilities)
    assert [file.name for file in disk_cache.path(capabilities, PIPELINES).parent.iterdir()] == [PIPELINES]


def test_pipelines_in_memory_are_bounded_and_a_graph_keeps_its_own(vulkan_only, make_device, monkeypatch):
    monkeypatch.setattr("vkattn.runtime.vulkan.pipelines.KEPT_PIPELINES", 1)
    device = make_device()
    source = vkattn.to_device(np.full(4, 2, FLOAT32), device)
    with device.capture() as graph:
        result = dense(source, FLOAT16)
    for dtype in (FLOAT16, BFLOAT16, BFLOAT16):
        compute(device, dtype)
    graph.replay()
    assert (result.numpy() == 2).all()
    assert (device.statistics().pipelines_compiled, device.statistics().handles["Pipeline"]) == (3, 2)
    del graph
    assert device.statistics().handles["Pipeline"] == 1
