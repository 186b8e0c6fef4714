"""The command buffers of short submissions that recur are encoded once."""

import numpy as np
import pytest

import vkattn
from vkattn.core.copy import copy, fill
from vkattn.runtime.vulkan import encoded

pytestmark = pytest.mark.once


@pytest.fixture
def watched(vulkan_only, make_device):
    """A new device, and a list that gains an entry for each command buffer that it encodes."""
    device, begun = make_device(), []
    if "VK_KHR_push_descriptor" not in device.dispatcher.context.extensions:
        pytest.skip("needs push descriptors")
    calls = device.dispatcher.context.calls
    begin = calls.vkBeginCommandBuffer
    calls.vkBeginCommandBuffer = lambda *arguments: (begun.append(arguments), begin(*arguments))[1]
    return device, begun


def test_a_loop_soon_encodes_nothing_and_sees_new_data(watched):
    device, begun = watched
    source, target = (vkattn.zeros(8, device=device) for _ in range(2))
    for value in range(8):
        begun.clear()
        source[...] = np.full(8, value, np.float32)
        copy(source, target)
        device.synchronize()  # so that each transfer takes the same place in the staging memory
        assert target.numpy().tolist() == [value] * 8
    assert begun == []


def test_a_destroyed_buffer_is_forgotten_although_another_may_get_its_handle(watched):
    device, begun = watched
    for value in range(4):
        tensor = vkattn.empty(8, device=device)
        begun.clear()
        for _ in range(5):
            fill(tensor, 1)
        assert 1 <= len(begun) < 5
        assert (tensor + value).numpy().tolist() == [1 + value] * 8
        del tensor
        device.synchronize()
        device.dispatcher._memory.trim(everything=True)


def test_they_are_bounded_and_none_is_encoded_anew_while_it_runs(watched, monkeypatch):
    """The validation layer would report that."""
    device, begun = watched
    monkeypatch.setattr(encoded, "_MOST_KEPT", 2)
    tensor, total = vkattn.empty(8, device=device), vkattn.zeros(8, device=device)
    for value in [*range(6)] * 10:
        fill(tensor, value)
        total += tensor
    assert total.numpy().tolist() == [150] * 8
    assert len({arguments[0] for arguments in begun}) <= 16 + 2
