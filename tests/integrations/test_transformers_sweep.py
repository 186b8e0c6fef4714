"""A few architectures of each kind through tools/transformers_sweep, and that the tool notices a fault."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from language_models import transformers_or_skip

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

VERDICTS = {
    "matches": [
        *("deepseek_v4", "bigbird_pegasus", "deepseek_v32"),  # a mask that is written into, a wrong is_causal, indices
        "inkling2_text",  # a sink for each query, and a position bias under a window
        *("splinter", "modernbert"),  # encoders
        *("t5gemma", "whisper"),  # encoder-decoders
        *("vit", "clip", "siglip2_vision_model", "qwen2_5_vl", "paligemma"),  # vision towers, alone and with text
    ],
    "no DeviceCache": ["minimax"],
    "refused": ["bloom", "data2vec-vision", "grounding-dino"],
    "never calls": ["deberta-v2"],
}


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    global transformers, sweep
    _, transformers, _ = transformers_or_skip()
    from tools.transformers_sweep import compare as sweep


@pytest.mark.parametrize(("name", "verdict"), [(name, each) for each, names in VERDICTS.items() for name in names])
def test_architectures(name, verdict):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {name}")
    rows = sweep.compare(name)
    assert {row["verdict"] for row in rows} == {verdict}, rows
    assert verdict != "matches" or {result for row in rows for result in row["steps"].values()} == {"matches"}, rows


@pytest.mark.parametrize(("fault", "verdict"), [(lambda mask: None, "wrong"), (lambda mask: mask[9], "crashed")])
def test_a_fault_is_noticed(monkeypatch, fault, verdict):
    assert sweep.compare("distilbert")[0]["verdict"] == "matches"
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    right = masks[sweep.IMPLEMENTATION]

    def faulty(**keywords):
        mask = right(**keywords)
        return None if mask is None else fault(mask)

    monkeypatch.setitem(masks._global_mapping, sweep.IMPLEMENTATION, faulty)
    assert sweep.compare("distilbert")[0]["verdict"] == verdict


def test_the_command_resumes_and_fails_while_a_result_is_wrong(tmp_path):
    out = tmp_path / "rows.jsonl"
    row = {"class": "", "kind": "encoder or other", "verdict": "wrong"}
    out.write_text("".join(json.dumps(row | {"type": name}) + "\n" for name in ("bert", "vit")))
    command = [sys.executable, "-m", "tools.transformers_sweep", "vit", "--jobs=2", f"--out={out}", "--resume"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    verdicts = {row["type"]: row["verdict"] for row in map(json.loads, out.read_text().splitlines())}
    assert (done.returncode, verdicts) == (1, {"bert": "wrong", "vit": "matches"}), done.stderr
