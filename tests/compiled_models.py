"""What the tests of the `torch.compile` back end share."""

import pytest

import vkattn
from vkattn import reference

torch = pytest.importorskip("torch")
explain = vkattn.integrations.torch.explain  # in a checkout, this import is what registers the back end


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, backend="vkattn", **options)


def tensors_in(value):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if torch.is_tensor(leaf)]


def assert_same(got, want, limit=1e-5):
    got, want = tensors_in(got), tensors_in(want)
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in want] != []
    for ours, theirs in zip(got, want, strict=True):
        if theirs.is_floating_point() and theirs.any():
            assert reference.relative_error(ours.detach().double().numpy(), theirs.detach().double().numpy()) <= limit
        else:
            assert torch.equal(ours, theirs)


def kernels_of(call):
    with vkattn.default_device().profile() as profile:
        call()
    return [record.kernel for record in profile.records]


def uploaded_by(call):
    device = vkattn.default_device()
    before = device.statistics().bytes_uploaded
    call()
    return device.statistics().bytes_uploaded - before


def on_cpu(model, *inputs, **named):
    return {operator.name for operator in explain(model, *inputs, **named).cpu_operators}
