"""Buffers, their reuse, and transfers."""

import sys

import numpy as np
import pytest

import vkattn
from vkattn.core.copy import dense, fill
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vkattn.runtime import host_memory
from vkattn.runtime.dispatcher import TexelFormat

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16, np.dtype(np.uint8), np.dtype(bool)])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 5, 7)])
def test_round_trip(device, dtype, shape):
    array = RANDOM.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)
    np.testing.assert_array_equal(vkattn.to_device(array.T, device).numpy(), array.T, strict=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array.transpose(2, 0, 1),
        lambda array: array[:, ::-1, 1::2],
        lambda array: array.astype(np.float64),
        lambda array: np.broadcast_to(array[:1, :1], array.shape),
    ],
    ids=["dense", "transposed", "reversed", "float64", "broadcast"],
)
def test_transfers_larger_than_all_the_staging_memory(vulkan_only, make_device, monkeypatch, view):
    from vkattn.runtime.vulkan import staging

    monkeypatch.setattr(staging, "SLOT_BYTES", 8192)
    monkeypatch.setattr(staging, "_BYTES_PER_THREAD", 1024)
    monkeypatch.setattr(staging, "_THREADS", 3)
    device = make_device()
    array = view(RANDOM.random((3, 101, 67), np.float32))
    first, small, second = (vkattn.to_device(item, device) for item in (array, [7.0], -array))
    np.testing.assert_array_equal(second.numpy(), -array)
    np.testing.assert_array_equal(first.numpy(), array)
    assert small.numpy() == 7
    assert device.statistics().handles["Buffer"] <= 3 + 4


@pytest.mark.once
def test_buffer_larger_than_a_binding(device):
    count = min(device.capabilities.limits.buffer_range, 128 << 20) // 4 + 1001
    array = np.arange(count, dtype=np.uint32)
    assert np.array_equal(vkattn.to_device(array, device).numpy(), array)


@pytest.mark.gpu
def test_bytes_past_4_gib(device):
    if device.capabilities.limits.allocation_bytes < 5 << 30:
        pytest.skip("the device has no buffers of 5 GiB")
    tensor = vkattn.Tensor.empty(device, (5, 1 << 28), FLOAT32)
    for row in range(5):
        fill(tensor.narrow(0, row, 1), row)
    device.upload(tensor.buffer, (5 << 30) - 4, np.array([9]), FLOAT32)
    assert device.download(tensor.buffer, (4 << 30) - 4, 2, FLOAT32).tolist() == [3, 4]
    assert device.download(tensor.buffer, (5 << 30) - 8, 2, FLOAT32).tolist() == [4, 9]
    assert device.download(tensor.buffer, 0, 1, FLOAT32).tolist() == [0]


def test_upload_is_ordered_with_dispatches_and_leaves_its_neighbours(device):
    tensor = vkattn.Tensor.empty(device, (9,), FLOAT16)
    source = np.array([2, 3, 4], FLOAT16)
    with device.operation():
        fill(tensor, 1)
        before = dense(tensor, FLOAT32)
        device.upload(tensor.buffer, 6, source, FLOAT16)
        source[:] = 0
        after = dense(tensor, FLOAT32)
    assert before.numpy().tolist() == [1] * 9
    assert after.numpy().tolist() == [1, 1, 1, 2, 3, 4, 1, 1, 1]


def test_transfer_outside_the_buffer_is_refused(device):
    buffer = device.allocate(32)
    with pytest.raises(vkattn.InvalidArgumentError, match="outside"):
        device.upload(buffer, buffer.nbytes - 4, np.zeros(2), FLOAT32)
    with pytest.raises(vkattn.InvalidArgumentError, match="outside"):
        device.download(buffer, buffer.nbytes - 4, 2, FLOAT32)


@pytest.mark.parametrize("texels", [TexelFormat(FLOAT32, 1), TexelFormat(FLOAT32, 4), TexelFormat(FLOAT16, 4)], ids=str)
def test_image_round_trip(vulkan_only, device, texels):
    data = RANDOM.random((5, 4, 3, texels.channels)).astype(texels.dtype)
    image = device.create_image((3, 4, 5), texels)
    device.write_image(image, data)
    np.testing.assert_array_equal(device.read_image(image), data, strict=True)
    with pytest.raises(vkattn.UnsupportedError, match="buffer path"):
        device.create_image((1, 1, device.capabilities.limits.image_size_3d + 1), texels)


@pytest.mark.once
def test_thousands_of_small_tensors_share_few_allocations(vulkan_only, make_device):
    device = make_device()
    with device.operation():
        tensors = [vkattn.to_device(np.full(1 + number % 300, number, np.float32), device) for number in range(5000)]
    assert device.statistics().handles["DeviceMemory"] < 50
    assert all((tensors[number].numpy() == number).all() for number in range(0, 5000, 97))
    del tensors
    device.synchronize()
    assert device.statistics().bytes_in_use == 0
    assert device.statistics().handles["Buffer"] <= 1024 + 4


def test_a_capture_leaves_nothing_in_the_pool(vulkan_only, make_device):
    device = make_device()
    x = vkattn.zeros(1000, device=device)
    with device.capture() as graph:
        x[...] = (x + 1) * (x[:500] - 1)[0]
    assert device.statistics().bytes_pooled == 0
    graph.replay()
    assert (x.numpy() == -1).all()


def test_dropped_buffers_are_reused_and_the_pool_is_bounded(vulkan_only, make_device):
    device = make_device(limits={"memory_bytes": 8 << 20})
    device.allocate(100_000)
    handles = device.statistics().handles
    for nbytes in range(99_000, 101_000, 100):
        device.allocate(nbytes)
    assert device.statistics().handles == handles
    for nbytes in range(100_000, 7_000_000, 100_000):
        device.allocate(nbytes)
        assert device.statistics().bytes_pooled <= 1 << 20
    assert 6_900_000 <= device.statistics().peak_bytes <= 8 << 20


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_memory_takes_the_least_of_machine_and_container(monkeypatch, tmp_path):
    (tmp_path / "limit").write_text(f"{500 << 20}\n")
    (tmp_path / "usage").write_text(f"{400 << 20}\n")
    (tmp_path / "memory.stat").write_text(f"anon 5\ninactive_file {100 << 20}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_FILES", [(str(tmp_path), "limit", "usage", "inactive_file")])
    assert host_memory.available() == 200 << 20
    with pytest.raises(vkattn.OutOfMemoryError, match="host"):
        host_memory.require(200 << 20)
    (tmp_path / "limit").write_text("max\n")
    assert host_memory.available() > 200 << 20
