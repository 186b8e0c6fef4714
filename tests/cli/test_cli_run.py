"""`vkattn run`."""

import io
import os
import zipfile

import numpy as np
import pytest
from command_line import vkattn_command

from vkattn import reference
from vkattn.dtypes import BFLOAT16

once = pytest.mark.once
RANDOM = np.random.default_rng(0)
QKV = {name: RANDOM.standard_normal((2, 2, tokens, 8), np.float32) for name, tokens in (("q", 4), ("k", 6), ("v", 6))}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npz(save=np.savez, **changes):
    file = io.BytesIO()
    save(file, **{name: array for name, array in (QKV | changes).items() if array is not None})
    return file.getvalue()


def run(contents, *flags, out="out.npz"):
    with open("in put.npz", "wb") as file:
        file.write(contents)
    return vkattn_command("run", "in put.npz", "-o", out, *flags)


def assert_wrote(want, name="out", limit=1e-5):
    with np.load("out.npz") as written:
        assert reference.relative_error(written[name], want) < limit


def test_it_writes_the_result():
    assert run(npz(), "--causal") == (0, "", "")
    assert_wrote(reference.attention(**QKV, causal=True))
    assert sorted(os.listdir()) == ["in put.npz", "out.npz"]


@once
def test_the_file_gives_options_and_flags_override_them():
    options = dict(mask=RANDOM.random((4, 6)) < 0.8, bias=RANDOM.standard_normal((2, 1, 6)), scale=0.5, causal=True)
    assert run(npz(np.savez_compressed, **options)).status == 0
    assert_wrote(reference.attention(**QKV, **options))
    assert run(npz(**options), "--no-causal", "--scale", "2").status == 0
    assert_wrote(reference.attention(**QKV, **options | dict(causal=False, scale=2)))


@once
def test_every_option_is_a_flag_and_a_key():
    options = dict(q_offset=[-1], kv_lens=[6, 4], softcap=2.0, sinks=[0.5, -1], alibi_slopes=[0.1, 0.2], window=[-1, 1])
    want = reference.attention(**QKV, **options | dict(window=(None, 1)), return_lse=True)
    swapped = {name: array.swapaxes(1, 2) for name, array in QKV.items()}
    flags = "--q-offset -1 --kv-lens 6,4 --softcap 2 --sinks 0.5,-1 --alibi-slopes 0.1,0.2 --window none,1"
    for contents, more in ((npz(**swapped), flags.split()), (npz(**swapped, **options), [])):
        assert run(contents, "--layout", "bshd", "--return-lse", "--kernel", "portable", *more) == (0, "", "")
        assert_wrote(want[0].swapaxes(1, 2))
        assert_wrote(want[1], "lse")


@once
def test_arrays_may_be_big_endian_fortran_float64_or_bfloat16():
    assert run(npz(**{name: np.asfortranarray(array, ">f8") for name, array in QKV.items()}, causal=[1.0])).status == 0
    assert_wrote(reference.attention(**QKV, causal=True))
    halves = {name: array.astype(BFLOAT16) for name, array in QKV.items()}
    assert run(npz(**halves)).status == 0
    assert_wrote(reference.attention(**halves), limit=8e-3)


@once
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16])
def test_safetensors_go_in_and_out(dtype):
    safetensors = pytest.importorskip("safetensors.numpy")
    arrays = {name: array.astype(dtype) for name, array in QKV.items()}
    contents = safetensors.save(arrays | dict(scale=np.array(0.25, dtype), causal=np.array([False])))
    assert run(contents, out="out.safetensors") == (0, "", "")
    got = safetensors.load_file("out.safetensors")["out"]
    assert got.dtype == dtype
    assert reference.relative_error(got, reference.attention(**arrays, scale=0.25)) < reference.TOLERANCES[dtype]
    assert_fails(contents[:-9], [], "damaged")


@once
def test_a_key_that_is_not_used_is_reported():
    status, _, err = run(npz(attn_mask=np.zeros(6), notes=np.array([{}])), "--causal")
    assert (status, err) == (0, "note: ignored 'attn_mask', 'notes' in in put.npz\n")


def assert_fails(contents, flags, cause):
    with open("out.npz", "w") as file:
        file.write("earlier")
    before = {*os.listdir(), "in put.npz"}
    status, out, err = run(contents, *flags)
    assert (status, out) == (1, "") and cause in err and len(err.splitlines()) == 1, err
    with open("out.npz") as file:
        assert file.read() == "earlier"
    assert set(os.listdir()) == before


def with_member(contents):
    file = io.BytesIO(npz(q=None))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("q.npy", contents)
    return file.getvalue()


def header_only(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, dict(descr="<f4", fortran_order=False, shape=shape))
    return file.getvalue()


FAILURES = {
    "missing key": (npz(k=None, K=QKV["k"]), [], "has no 'k'; it holds 'q', 'v', 'K'"),
    "empty": (b"", [], "is empty"),
    "text": (b"q,k,v\n1,2,3\n", [], "neither .npz nor .safetensors"),
    "npy": (header_only((1,)), [], "neither .npz nor .safetensors"),
    "truncated": (npz()[:-40], [], "damaged"),
    "flipped byte": (npz()[:400] + bytes([npz()[400] ^ 1]) + npz()[401:], [], "damaged"),
    "no array": (with_member(b"hello"), [], "q is not an array"),
    "absurd header": (with_member(header_only((2**20,) * 3)), [], "damaged"),
    "three axes": (npz(q=QKV["q"][0]), [], "q has shape (2, 4, 8)"),
    "head size": (npz(k=QKV["k"][..., :4]), [], "same head size"),
    "mask shape": (npz(mask=np.ones((5, 6), bool)), [], "mask has shape (5, 6)"),
    "strings": (npz(q=np.array(["a"])), [], "q is <U1"),
    "two scales": (npz(scale=[1, 2]), [], "scale has shape (2,)"),
    "causal text": (npz(causal="false"), [], "causal is 'false'"),
    "window": (npz(), ["--window", "a,b"], "--window is 'a,b'"),
    "lengths": (npz(), ["--kv-lens", "7"], "kv_lens holds 7"),
    "kernel": (npz(), ["--kernel", "fast"], "kernel is 'fast'"),
    "no folder": (npz(), ["-o", "nowhere/out.npz"], "folder does not exist"),
    "folder": (npz(), ["-o", "."], "not a regular file"),
    "the input": (npz(), ["-o", "in put.npz"], "the input file"),
}


@once
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_one_line_and_leaves_the_output(name):
    assert_fails(*FAILURES[name])


@once
def test_a_missing_file_is_named():
    assert (
        vkattn_command("run", "none.npz", "-o", "out.npz").err
        == "error: cannot read none.npz: No such file or directory"
    )


class LeavesATrace:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@once
def test_nothing_is_unpickled():
    assert_fails(npz(q=np.array([LeavesATrace()])), [], "q holds Python objects")
    assert not os.path.exists("unpickled")


@once
def test_a_full_disk_leaves_the_output(monkeypatch):
    contents = npz()

    def write_a_part(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", write_a_part)
    assert_fails(contents, ["--causal"], "cannot write out.npz: No space left")
