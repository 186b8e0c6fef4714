"""The `onnx` package's own Attention cases, through its reference evaluator."""

import functools
import warnings

import numpy as np
import pytest

import vkattn
from vkattn import reference

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.once


@functools.cache
def conformance_cases():
    """Making them takes seconds, so it waits for a test that runs."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases("Attention") if "_expanded" not in case.name]


def evaluate(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model, new_ops=[vkattn.integrations.onnx.Attention]).run(None, feeds)


def without_scores(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if len(model.graph.node[0].output) == 4:
        del model.graph.node[0].output[3], model.graph.output[-1]
    return model


def run_node(outputs=("Y",), **arguments):
    feeds = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    names = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
    attributes = {name: value for name, value in arguments.items() if name not in feeds}
    node = onnx.helper.make_node("Attention", [name * (name in feeds) for name in names], outputs, **attributes)
    described = [[onnx.helper.make_empty_tensor_value_info(name) for name in side if name] for side in (feeds, outputs)]
    return evaluate(onnx.helper.make_model(onnx.helper.make_graph([node], "attention", *described)), feeds)


def random_qkv():
    return dict(zip("QKV", np.random.default_rng(0).standard_normal((3, 2, 3, 4, 8), np.float32), strict=True))


def test_every_conformance_case_passes(device):
    from onnx.backend.test.runner import Runner

    cases, failures = conformance_cases(), {}
    assert len(cases) == 93 if onnx.__version__.startswith("1.24.") else len(cases) >= 62
    for case in cases:
        model = without_scores(case.model)
        for inputs, wanted in case.data_sets:
            with device.profile() as profile:
                got = evaluate(model, {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)})
            assert profile.records, case.name
            try:
                Runner.assert_similar_outputs(wanted[: len(model.graph.output)], got, case.rtol, case.atol)
            except AssertionError as error:
                failures[case.name] = str(error)[:600]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def test_the_scores_are_refused_by_name():
    with pytest.raises(vkattn.UnsupportedError, match="qk_matmul_output"):
        run_node(("Y", "", "", "scores"), **random_qkv())


def test_a_short_mask_hides_the_later_keys_and_integers_are_added():
    qkv, mask = random_qkv(), np.array([[0, 2, -1]], np.int32)
    want = reference.attention(*qkv.values(), mask=np.array([0, 2, -1, -np.inf]))
    assert reference.relative_error(run_node(attn_mask=mask, **qkv)[0], want) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(past_key=np.zeros((2, 3, 1, 8), np.float32)), "past_key and past_value"),
        (dict.fromkeys(["past_key", "past_value"], np.zeros((2, 1, 1, 8), np.float32)), "past_key has shape"),
        (dict(Q=np.zeros((2, 4, 24), np.float32)), "q_num_heads is None"),
        (dict(Q=np.zeros((2, 4, 24), np.float32), q_num_heads=5), "q_num_heads is 5"),
    ],
)
def test_a_wrong_node_names_the_cause(changes, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        run_node(**random_qkv() | changes)
