"""How `make vendors` reads a compiler's output and judges it. The compilers themselves are not part of the suite."""

import pytest
from made_up_devices import PROFILES

from tools.vendors import floors, work
from tools.vendors.gpus import GPUS
from tools.vendors.loops import matrix_loops

pytestmark = pytest.mark.once

LISTING = """
BB0:
\tv_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]
BB1:
\ts_cbranch_scc1 BB3
\tds_load_b64 v[8:9], v24
(invalid instruction)
\tv_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]
\ts_cbranch_scc0 BB1
BB2:
\tv_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]
\ts_branch BB1
BB3:
\tv_add_f32_e32 v0, v1, v2
\ts_cbranch_scc0 BB3
"""


def test_a_loop_runs_to_its_last_branch_back():
    [loop] = matrix_loops(LISTING)
    assert loop.kinds == {"s_*": 3, "wmma": 2, "ds_load_b64": 1, "unknown to the disassembler": 1}
    assert loop.per_product == 3.5


@pytest.mark.parametrize(
    ("gpu", "name", "figures", "per_product", "missed"),
    [
        ("apple-m1", "token", {}, None, ""),
        ("apple-m1", "token", {"spills": 1}, None, "1 spills"),
        ("apple-m1", "token", {"spills": None}, None, "no count"),
        ("arc-a770", "decode", {"spills": 50}, None, ""),
        ("arc-a770", "decode", {"spills": 51}, None, "51 spills"),
        ("arc-a770", "prefill-256", {"spills": 51, "seconds": 11}, None, ""),
        ("arc-a770", "decode", {"seconds": 11}, None, "11.0 s"),
        ("rdna3", "prefill-256", {"spills": 38}, 16, ""),
        ("rdna3", "prefill-256", {"spills": 39}, 16, "39 spills"),
        ("rdna4", "prefill-128", {}, 11.1, "11.1 instructions"),
    ],
)
def test_floors(gpu, name, figures, per_product, missed):
    pipeline = {"work": name, "shader": "any", "spills": 0, "seconds": 0} | figures
    found = list(floors.misses(gpu, [pipeline], per_product))
    assert len(found) == bool(missed) and missed in "".join(found)


def test_every_gpu_has_a_profile():
    assert set(GPUS) == set(PROFILES)


def test_all_the_work_can_be_planned(pretend):
    assert tuple(work.WORK) == floors.WORK
    device = pretend(PROFILES["arc-b580"])
    for make_calls in work.WORK.values():
        make_calls(device)()
    shaders = {kernel.module.name for kernel in device.dispatcher.kernels}
    assert {"portable", "decode", "linear_coopmat_shared", "append_rotary", "sample_cutoff"} <= shaders
