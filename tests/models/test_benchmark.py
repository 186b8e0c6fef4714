"""The benchmark's rows for a whole model."""

from dataclasses import replace

import pytest
from tiny_models import write_model

from vkattn.bench import suite
from vkattn.bench.ours import OurRunner
from vkattn.bench.sizes import TINY
from vkattn.bench.work import Inference
from vkattn.models.batch import Batch

pytestmark = pytest.mark.once


def test_a_file_gets_rows_that_count_its_tokens_and_see_a_wrong_one(device, tmp_path, monkeypatch):
    path = str(tmp_path / "model.gguf")
    write_model(tmp_path / "model.gguf", formats={"blk": "Q8_0"})
    assert suite.select_rows(TINY, ["models"]) == {"models": []}
    work = Inference(path, "generate", 1, 4)
    jobs = suite.jobs_of(suite.select_rows(replace(TINY, models=(path,)), ["models"]))
    assert jobs[:2] == [(suite.VKATTN, work), (suite.LLAMA_CPP, work)] and work.cost.flops == 4

    runner = OurRunner(device.index)
    (trial,) = runner.prepare(work, TINY)
    assert trial.run(1) > 0 and trial.error() == 0 and trial.peak_bytes > work.cost.nbytes / 2
    monkeypatch.setattr(Batch, "draw_next", lambda batch, *_: batch.ids.__setitem__(..., 0))
    assert trial.error() == 1
    runner.release()
