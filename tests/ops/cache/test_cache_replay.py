"""`KVCache` steps that are captured once and replayed, and any order of its calls."""

import gc

import numpy as np
import pytest
from attention_cases import assert_close, is_software, on_gpu, once, refused
from cache_cases import Modelled
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import vkattn


class Step:
    """A captured append of one token and attend, on tensors that can be refilled."""

    def __init__(self, model, counts=None):
        self.model, self.counts, device = model, counts, model.cache.device
        self.q, self.k, self.v = (vkattn.to_device(x, device) for x in (model.queries(), *model.tokens(1)))
        with device.capture() as self.graph:
            model.cache.append(self.k, self.v, counts)
            self.out, _ = model.cache.attend(self.q, return_lse=True)

    def replay(self):
        tokens = self.model.tokens(1)
        for tensor, array in zip((self.k, self.v), tokens, strict=True):
            tensor.device.upload(tensor.buffer, 0, array, tensor.dtype)
        self.graph.replay()
        self.model.follow(*tokens, self.counts.numpy() if isinstance(self.counts, vkattn.Tensor) else self.counts)

    def check(self):
        assert_close(self.out.numpy(), self.model.expected(self.q.numpy())[0])


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("dtype", ["float16", on_gpu("q8_0")])
def test_a_thousand_replays(make_device, dtype):
    device = make_device()
    model = Modelled(device, dtype=dtype, capacity=1010)
    model.append(10, [10, 0])
    step, seen = Step(model), set()
    assert model.cache.lengths.tolist() == [10, 0]  # capturing runs nothing
    for number in range(1000):
        step.replay()
        if number % 111 == 0:
            step.check()
            gc.collect()
            now = device.statistics()
            seen.add((now.pipelines_compiled, now.bytes_in_use, now.bytes_allocated))
    assert model.cache.lengths.tolist() == [1010, 1000]
    assert len(seen) == 1 and now.pipelines_compiled <= 12


@pytest.mark.once
def test_a_thousand_plain_steps(vulkan_only, make_device):
    device = make_device()
    model = Modelled(device, batch=1)
    for number in range(1000):
        model.append(1)
        if number % 37 == 0:
            model.check()
        else:
            model.cache.attend(model.queries(), return_lse=True)
    assert device.statistics().pipelines_compiled <= 12
    assert device.statistics().bytes_in_use < 1 << 20


@pytest.mark.parametrize("counts", [None, [1, 0], "resident"], ids=str)
def test_a_replay_never_writes_past_the_capacity(device, counts):
    model = Modelled(device, capacity=6)
    model.append(4, [4, 1])
    step = Step(model, vkattn.to_device([1, 0], device) if counts == "resident" else counts)
    for _ in range(2):
        step.replay()
    step.check()
    step.replay()
    derived = vkattn.attention(step.out, step.out, step.out, return_lse=True)[0]
    for result in (step.out, step.out, derived):
        with pytest.raises(vkattn.InvalidArgumentError, match="full at 6 tokens"):
            result.numpy()
    assert model.cache.lengths[0] == 6
    model.truncate([5, 6])  # every token that had room is intact, the next head's and item's too
    model.check()
    step.replay()
    step.check()


@pytest.mark.parametrize("method", [once("truncate"), once("reorder")])
def test_what_cannot_be_captured_is_refused(device, method):
    cache = Modelled(device).cache
    with refused(device, f"^{method} cannot be captured"), device.capture():
        getattr(cache, method)([0, 0])


@pytest.mark.once
def test_a_graph_is_refused_once_its_cache_has_grown(device):
    model = Modelled(device)
    step = Step(model)
    model.append(model.cache.capacity + 1)
    with refused(device, "has grown"):
        step.graph.replay()
    assert model.cache.lengths.tolist() == model.lengths
    model.check()


@pytest.mark.parametrize(("dtype", "capacity"), [("float16", None), ("q8_0", 40)])
def test_any_order_of_calls(configuration, device, dtype, capacity):
    def per_item(most):
        return st.lists(st.integers(0, most), min_size=3, max_size=3)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model = Modelled(device, batch=3, dtype=dtype, capacity=capacity)
            self.step, self.step_capacity = None, 0

        @rule(data=st.data(), count=st.sampled_from([1, 3, 20, 150]), put=st.sampled_from([None, list, "resident"]))
        def append(self, data, count, put):
            counts = data.draw(per_item(count)) if put else None
            needed = max(np.add(self.model.lengths, counts or count))
            counts = vkattn.to_device(counts, device) if put == "resident" else counts
            if capacity and needed > capacity:
                with refused(device, "past its capacity"):
                    self.model.append(count, counts)
            else:
                self.model.append(count, counts)

        @rule(length=st.integers(0, 30) | per_item(200))
        def truncate(self, length):
            self.model.truncate(length)

        @rule(indices=per_item(2))
        def reorder(self, indices):
            self.model.reorder(indices)

        @precondition(lambda self: max(self.model.lengths) < self.model.cache.capacity)
        @rule()
        def replay(self):
            if self.step_capacity != self.model.cache.capacity:
                self.step, self.step_capacity = Step(self.model), self.model.cache.capacity
            self.step.replay()
            self.step.check()

        @rule()
        def prefill(self):
            self.model.check(20)

        @rule()
        def lengths(self):  # no invariant, since asking brings the host's count up to date
            assert self.model.cache.lengths.tolist() == self.model.lengths

        @invariant()
        def decode(self):
            self.model.check()

    examples = 3 if configuration in ("kompute", "swiftshader") else 8 if is_software(device) else 60
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=25))
