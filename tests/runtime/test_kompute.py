"""What is particular to the Kompute back end. The rest of the suite runs through it in the `kompute` configuration."""

import dataclasses
import gc
import importlib.util
import os
import struct
import sys
import types

import numpy as np
import pytest
from device_features import needs
from workloads import WORKLOADS, assert_all

import vkattn
from vkattn import reference
from vkattn.compiler.library import load_module
from vkattn.core.copy import fill
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32
from vkattn.runtime.dispatcher import BufferRange, Dispatch, Kernel, TexelFormat
from vkattn.runtime.kompute import memory, pipelines, session

BYTE = np.dtype(np.uint8)
each_workload = pytest.mark.parametrize("workload", WORKLOADS)


@pytest.fixture
def kompute(make_device):
    """Opens a device on Kompute."""
    if importlib.util.find_spec("kp") is None:
        pytest.skip("kp is not installed")
    return lambda **options: make_device(backend="kompute", **options)


def move(device, source, target, words, source_word=0, target_word=0):
    push = struct.pack("<6I", source_word, target_word, words, 2**32 - 1, 2**32 - 1, 0)
    device.dispatch(Dispatch(Kernel(load_module("move_words"), {}), (source, target), push, (1, 1, 1), words))


def test_without_kp_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "kp", None)
    with pytest.raises(vkattn.UnsupportedError, match="pip install kp==0.9.0"):
        vkattn.Device(backend="kompute")


def test_a_kp_that_repeats_the_first_element_is_refused(monkeypatch):
    """As kp does beside NumPy 2."""
    destroyed = []

    def tensor_t(words, kind):
        return types.SimpleNamespace(data=lambda: np.broadcast_to(words[0], words.shape))

    stand_in = types.SimpleNamespace(
        Manager=lambda index: types.SimpleNamespace(tensor_t=tensor_t, destroy=lambda: destroyed.append(index)),
        TensorTypes=types.SimpleNamespace(device=None),
        OpTensorSyncDevice=None,
        OpTensorSyncLocal=None,
    )
    monkeypatch.setitem(sys.modules, "kp", stand_in)
    with pytest.raises(vkattn.UnsupportedError, match="numpy<2"):
        vkattn.Device(backend="kompute")
    assert len(destroyed) == 1


def test_opening_leaves_logging_and_the_environment_alone(kompute, run_python):
    source = """
        import logging, os, vkattn
        before = dict(os.environ)
        vkattn.Device(backend="kompute")
        print(logging.getLogger().handlers, os.environ == before)
    """
    assert run_python(source) == "[] True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_validation_layer_loads_only_on_request_and_then_reports(kompute, run_python):
    source = """
        import numpy as np, vkattn
        session = vkattn.Device(backend="kompute").dispatcher.session
        print("libVkLayer_khronos_validation" in open("/proc/self/maps").read())
    """
    assert run_python(source, VKATTN_VALIDATION="") == "False\n"
    if os.environ.get("VKATTN_VALIDATION") == "1":
        two_copies_with_no_barrier = """
            import numpy as np, vkattn
            device = vkattn.Device(backend="kompute")
            session = device.dispatcher.session
            copy = session._to_device([session.staged_tensor(np.zeros(64, np.uint32))])
            session.manager.sequence().record(copy).record(copy).eval()
        """
        assert "Validation Error: [ SYNC-HAZARD-WRITE-AFTER-WRITE ]" in run_python(two_copies_with_no_barrier)


def test_only_features_that_need_no_enabling_are_offered(kompute, make_device):
    device, direct = kompute(), make_device(backend="vulkan")
    subgroups = {name for name in direct.capabilities.features if name.startswith("subgroup")}
    images = {"storage_images", "texel_buffers"} if hasattr(session.import_kp(), "Image") else set()
    assert device.capabilities.features == subgroups - {"subgroup_size_control"} | images
    assert not device.capabilities.matrix_shapes


def test_images_run_or_name_the_other_back_end(kompute):
    device, x = kompute(), np.ones((1, 1, 4, 4), np.float32)
    calls = (
        lambda: vkattn.attention(x, x, x, kernel="cross_image", device=device),
        lambda: vkattn.kernels.qk_cross_pack1to4(x[0], x[0] / 4, path="image", device=device),
        lambda: vkattn.kernels.transpose_32(np.ones((70, 90), np.float32), path="image", device=device),
    )
    for call in calls:
        if hasattr(session.import_kp(), "Image"):
            assert_all(call(), 1)
        else:
            with pytest.raises(vkattn.UnsupportedError, match='backend="vulkan"'):
                call()


@pytest.mark.parametrize("width", [1, 3, 5, 16, 17])
@pytest.mark.parametrize("texels", [TexelFormat(FLOAT32, 4), TexelFormat(np.dtype(np.uint16), 1)], ids=["rgba", "r16"])
def test_images_of_any_width_come_back(kompute, width, texels):
    device = kompute()
    needs(device, "storage_images")
    data = np.arange(6 * width * texels.channels).astype(texels.dtype).reshape(2, 3, width, -1)
    image = device.create_image((width, 3, 2), texels)
    device.write_image(image, data)
    image.handle.data()[:] = 0
    np.testing.assert_array_equal(device.read_image(image), data)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_attention(kompute, dtype):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, heads, 37, 16)).astype(dtype) for heads in (4, 2, 2))
    got = vkattn.attention(q, k, v, causal=True, device=kompute())
    assert reference.relative_error(got, reference.attention(q, k, v, causal=True)) <= reference.TOLERANCES[dtype]


@pytest.mark.parametrize("bits", [0x7F800001, 0x7FC00000, 0xFFFFFFFF, 0x00000001, 0x80000000], ids=hex)
def test_push_constants_keep_every_bit(kompute, bits):
    """As floats, these are NaNs, a subnormal and −0."""
    tensor = vkattn.Tensor.empty(kompute(), (3,), UINT32)
    fill(tensor, bits)
    assert list(tensor.numpy()) == [bits] * 3


def test_specialization_constants_keep_every_bit(kompute):
    """-8,388,607 has the bits of a signalling NaN. The shader leaves heads from B on alone, and so all of them."""
    device = kompute()
    module = load_module("qk_cross.fp32.buffer")
    assert pipelines.packed_constants(Kernel(module, {"B": -8_388_607})) == struct.pack(
        "<6I", 0, 0, 0, 0, 0xFF800001, 0
    )
    ones, scores = (vkattn.to_device(np.full(4, value, np.float32), device) for value in (1, 7))
    bound = (*(BufferRange(tensor.buffer, 0, 16) for tensor in (ones, ones, scores)), None)
    for heads, want in ((-8_388_607, 7), (1, 4)):
        push = struct.pack("<5i", 1, 1, 4, 1, 2)
        device.dispatch(Dispatch(Kernel(module, {"B": heads}), bound, push, (1, 1, 1), 1))
        assert scores.numpy()[0] == want


@pytest.mark.parametrize("limits", [{}, {"buffer_range": 1024}], ids=["one tensor", "several"])
def test_any_bytes_are_written_and_read(kompute, limits):
    device, random = kompute(limits=limits), np.random.default_rng(0)
    mirror = random.integers(0, 256, 5008, np.uint8)
    buffer = device.allocate(mirror.size)
    assert len(buffer.segments) == (5 if limits else 1)
    device.upload(buffer, 0, mirror, BYTE)
    for offset, size in ((1, 1), (2, 1), (3, 2), (5, 6), (1021, 7), (1000, 3001), (5007, 1), (2048, 1024)):
        mirror[offset : offset + size] = random.integers(0, 256, size, np.uint8)
        device.upload(buffer, offset, mirror[offset : offset + size], BYTE)
        np.testing.assert_array_equal(
            device.download(buffer, offset - 1, size + 1, BYTE), mirror[offset - 1 :][: size + 1]
        )
    np.testing.assert_array_equal(device.download(buffer, 0, mirror.size, BYTE), mirror)


def test_a_buffer_past_the_real_binding_limit(kompute):
    device = kompute()
    words = device.capabilities.limits.window_bytes // 4
    if words > 2**26:
        pytest.skip("the limit is too large to reach quickly")
    buffer, data = device.allocate(4 * words + 2**23), np.arange(2**21, dtype=np.uint32)
    device.upload(buffer, 4 * (words - 2**20), data, UINT32)
    target = device.allocate(2048)
    move(device, BufferRange(buffer, 4 * (words - 256), 2048), BufferRange(target, 0, 2048), 512)
    np.testing.assert_array_equal(device.download(target, 0, 512, UINT32), data[2**20 - 256 :][:512])
    np.testing.assert_array_equal(device.download(buffer, 4 * (words - 2**20), data.size, UINT32), data)


@pytest.mark.parametrize("limits", [{}, {"buffer_range": 1024}], ids=["one tensor", "several"])
def test_ranges_with_offsets_are_bound(kompute, limits):
    device, want = kompute(limits=limits), np.arange(1024, dtype=np.uint32)
    tensor = vkattn.to_device(want, device)
    move(device, BufferRange(tensor.buffer, 768, 512), BufferRange(tensor.buffer, 2816, 768), 100, 3, 20)
    want[704 + 20 :][:100] = want[192 + 3 :][:100]
    np.testing.assert_array_equal(tensor.numpy(), want)


@pytest.mark.parametrize("first", [0, 256])
def test_two_written_ranges_may_overlap(kompute, first):
    """The source is declared written, and lies over the target: copying it back must not undo the target's words."""
    device, want = kompute(), np.arange(512, dtype=np.uint32)
    tensor, module = vkattn.to_device(want, device), load_module("move_words")
    bindings = tuple(dataclasses.replace(binding, written=True) for binding in module.bindings)
    kernel = Kernel(dataclasses.replace(module, bindings=bindings), {})
    bound = BufferRange(tensor.buffer, 512, 1024), BufferRange(tensor.buffer, first, 1024)
    device.dispatch(Dispatch(kernel, bound, struct.pack("<6I", 200, 150, 40, 2**32 - 1, 2**32 - 1, 0), (1, 1, 1), 1))
    want[first // 4 + 150 :][:40] = want[128 + 200 :][:40]
    np.testing.assert_array_equal(tensor.numpy(), want)


@each_workload
def test_a_loop_and_a_replay_make_nothing_new(kompute, workload):
    device = kompute()
    call = workload(device, 3)
    with device.capture() as graph:
        replayed = call()

    def use(times):
        for _ in range(times):
            assert_all(call(), 3)
            graph.replay()
            assert_all(replayed, 3)
        now = device.statistics()
        return now.pipelines_compiled, now.handles, now.bytes_allocated

    assert use(2) == use(10)


def test_the_caches_are_bounded_but_hold_a_whole_graph(kompute, monkeypatch):
    monkeypatch.setattr(pipelines, "CACHED_ALGORITHMS", 4)
    monkeypatch.setattr(memory, "POOLED_BLOCKS", 3)
    device = kompute()
    tensors = [vkattn.to_device([number], device) for number in range(8)]
    assert device.statistics().handles["Algorithm"] == 4
    with device.capture() as graph:
        for tensor in tensors:
            fill(tensor, 9)
    graph.replay()
    compiled = device.statistics().pipelines_compiled
    graph.replay()
    assert device.statistics().pipelines_compiled == compiled
    del graph, tensors, tensor
    gc.collect()
    now = device.statistics()
    assert now.handles["Tensor"] == 3 and now.handles["Algorithm"] <= 4 and now.bytes_in_use == 0


def test_a_profile_times_each_dispatch(kompute):
    device = kompute()
    tensor = vkattn.Tensor.empty(device, (1000,), FLOAT32)
    with device.profile() as profile:
        fill(tensor, 2)
    assert [(record.kernel, record.seconds > 0) for record in profile.records] == [("copy", True)]
    assert_all(tensor, 2)


def fail_with(text):
    def fail(*arguments):
        raise RuntimeError(text)

    return fail


@each_workload
@pytest.mark.parametrize(
    "evaluate", [fail_with("vk::Device::createFence: ErrorDeviceLost"), lambda sequence: None], ids=["loud", "silent"]
)
def test_a_lost_device_raises_and_a_new_one_works(kompute, monkeypatch, workload, evaluate):
    """kp ignores the results of submitting and waiting, so a real loss is silent: the commands just do not run."""
    device = kompute()
    call = workload(device, 3)
    assert_all(call(), 3)
    with monkeypatch.context() as patch, pytest.raises(vkattn.DeviceLostError):
        patch.setattr(session.import_kp().Sequence, "eval", evaluate)
        call().numpy()
    with pytest.raises(vkattn.DeviceLostError, match="new Device"):
        call()
    assert_all(workload(kompute(), 4)(), 4)


def test_synchronize_notices_a_silent_loss(kompute, monkeypatch):
    device = kompute()
    device.synchronize()
    monkeypatch.setattr(session.import_kp().Sequence, "eval", lambda sequence: None)
    with pytest.raises(vkattn.DeviceLostError):
        device.synchronize()


@each_workload
@pytest.mark.parametrize("method", ["tensor_t", "algorithm", "sequence"])
def test_a_failed_allocation_raises_and_leaves_the_device_intact(kompute, monkeypatch, workload, method):
    device = kompute()
    call = workload(device, 3)
    held = [call()]
    with monkeypatch.context() as patch, pytest.raises(vkattn.OutOfMemoryError):
        patch.setattr(session.import_kp().Manager, method, fail_with("vk::Device: ErrorOutOfDeviceMemory"))
        for _ in range(20):
            held.append(call())
    assert_all(call(), 3)
    assert_all(held[-1], 3)


def test_the_drivers_count_of_allocations_is_kept(kompute, monkeypatch):
    device = kompute()
    monkeypatch.setattr(device.dispatcher._memory, "_most_allocations", 5)
    held = [device.allocate(16) for _ in range(5)]
    with pytest.raises(vkattn.OutOfMemoryError, match="allocation for each tensor"):
        device.allocate(1000)
    held.pop()
    assert device.allocate(1000).nbytes == 1008
