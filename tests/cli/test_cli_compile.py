"""`vkattn compile`, as a shader author uses it."""

import codecs
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from command_line import toolchain_or_skip, vkattn_command

from vkattn.cli.shader_selection import all_variants
from vkattn.compiler.library import load_module
from vkattn.compiler.reflection import reflect
from vkattn.dtypes import FLOAT32
from vkattn.runtime.dispatcher import BufferRange, Dispatch, Kernel

pytestmark = pytest.mark.once

SHADER = """#version 450
#include "common.glsl"
#include "local.glsl"
layout(local_size_x = WIDTH) in;
layout(constant_id = 0) const int M = 0;
layout(constant_id = 1) const bool negate = false;
layout(constant_id = 2) const float gain = 1.0;
layout(push_constant) uniform Sizes { int M; } p;
layout(binding = 0) writeonly buffer Out { float values[]; };
void main() { values[gl_GlobalInvocationID.x] = (negate ? -gain : gain) * (psc(M) / 2); }
"""
LOCAL = "#ifndef WIDTH\n#define WIDTH \\\n    4\n#endif\n"


@pytest.fixture(params=["glslc", "glslangValidator"])
def compiler(request, tmp_path_factory, monkeypatch):
    """Leaves only this compiler, and spirv-tools, on PATH."""
    folder = tmp_path_factory.mktemp("bin")
    for name in (request.param, "spirv-opt", "spirv-val"):
        (folder / name).symlink_to(shutil.which(name) or pytest.skip(f"needs {name}"))
    monkeypatch.setenv("PATH", str(folder))


@pytest.fixture
def source(tmp_path, monkeypatch):
    toolchain_or_skip()
    folder = tmp_path / "my shaders é"
    folder.mkdir()
    (folder / "local.glsl").write_text(LOCAL)
    (folder / "fill it.comp").write_text(SHADER)
    monkeypatch.chdir(tmp_path)
    return Path(folder.name, "fill it.comp")


def interface(*arguments):
    finished = vkattn_command("compile", "--reflect", *arguments)
    assert finished.status == 0, finished.err
    return json.loads(finished.out)


def refusal(*arguments):
    finished = vkattn_command("compile", *arguments)
    assert finished.status != 0 and not finished.out
    return finished.err


def files_written():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.suffix in (".spv", ".partial"))


def test_list_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    rows = vkattn_command("compile", "--list").out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == [variant.name for variant in all_variants()]
    rows = vkattn_command("compile", "--list", "qk_cross", "--path", "image", "--precision", "fp16").out.splitlines()
    assert [row.split()[:3] for row in rows[1:]] == [["qk_cross.fp16_storage.image", "image", "fp16_storage"]]


def test_reflecting_a_bundled_kernel_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = interface("qk_cross_pack1to4")
    assert found["name"] == "qk_cross_pack1to4.fp32.buffer"
    assert found["workgroup_size"] == [8, 8, 1]
    assert [c["name"] for c in found["constants"][:6]] == ["attn_mask", "M", "N", "K", "B", "attn_mask_dims"]
    assert [binding["name"] for binding in found["bindings"]] == ["q", "k", "scores", "mask"]
    assert interface("transpose_16", "--path", "image")["features"] == ["texel_buffers"]


def test_a_bundled_kernel_takes_a_path_a_precision_and_constants(source):
    options = ["--path", "image", "--precision", "fp16_packed", "--spec", "M=4", "--spec", "attn_mask=1"]
    assert vkattn_command("compile", "qk_cross_pack1to4", *options, "-o", "out/qk.spv").status == 0
    module, general = reflect("qk", Path("out/qk.spv").read_bytes()), load_module("qk_cross_pack1to4.fp16_packed.image")
    assert general.constants.keys() - module.constants.keys() == {"M", "attn_mask"}
    assert module.bindings == general.bindings
    assert len(module.code) < len(general.code)


def test_precision_is_baked_where_it_is_a_constant(source):
    for precision in ("fp32", "fp16"):
        found = interface("rearrange_qkv", "--precision", precision, "-o", f"{precision}.spv")
        assert not [constant for constant in found["constants"] if "format" in constant["name"]]
    by_name = [f"--spec={array}_format=1" for array in ("query", "key", "value")]
    assert vkattn_command("compile", "rearrange_qkv", *by_name, "-o", "fp16.spv", "--check").status == 0
    assert Path("fp32.spv").read_bytes() != Path("fp16.spv").read_bytes()


def test_a_users_file_with_the_projects_includes(source, compiler):
    assert interface(source, "-o", "out.spv") == {
        "name": "fill it",
        "workgroup_size": [4, 1, 1],
        "shared_bytes": 0,
        "bindings": [{"name": "values", "index": 0, "kind": "buffer", "written": True, "set": 0}],
        "constants": [
            {"name": "M", "id": 0, "type": "int", "default": 0},
            {"name": "negate", "id": 1, "type": "bool", "default": False},
            {"name": "gain", "id": 2, "type": "float", "default": 1.0},
        ],
        "push_constants": [{"name": "M", "offset": 0, "type": "int"}],
        "features": [],
    }
    assert files_written() == ["out.spv"]


def test_baked_constants_decide_the_result(source, device):
    assert vkattn_command("compile", source, "--spec", "M=-7", "--spec", "negate=1", "--spec", "gain=0.5").status == 0
    module = reflect("fill", Path("fill it.spv").read_bytes())
    assert not module.constants
    buffer = device.allocate(16)
    push = struct.pack("<i", 100) * len(module.push_constants)
    device.dispatch(Dispatch(Kernel(module, {}), (BufferRange(buffer, 0, 16),), push, (1, 1, 1), 1))
    np.testing.assert_array_equal(device.download(buffer, 0, 4, FLOAT32), 1.5)


def test_defines_and_include_folders(source, compiler):
    Path("more includes").mkdir()
    (source.parent / "local.glsl").rename("more includes/local.glsl")
    assert "local.glsl" in refusal(source)
    assert interface(source, "-I", "more includes")["workgroup_size"][0] == 4
    assert interface(source, "-Imore includes", "-D", "WIDTH=(3 * 4)")["workgroup_size"][0] == 12
    assert interface(source, "-Imore includes", "-DWIDTH")["workgroup_size"][0] == 1


def test_path_and_precision_reach_a_users_file(source):
    source.write_text('#version 450\n#include "access.glsl"\nINPUT4(0, x);\nvoid main() {}\n')
    assert interface(source)["features"] == []
    assert interface(source, "--precision", "fp16")["features"] == ["fp16_storage"]
    assert interface(source, "--path", "image")["bindings"][0]["kind"] == "sampled_image"


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [(b"", "utf-8", "\r\n"), (codecs.BOM_UTF8, "utf-8", "\n"), (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n")],
)
def test_line_ends_and_byte_order_marks_change_nothing(source, compiler, mark, encoding, line_end):
    assert vkattn_command("compile", source).status == 0
    for path in source.parent.iterdir():
        path.write_bytes(mark + path.read_text().replace("\n", line_end).encode(encoding))
    finished = vkattn_command("compile", source, "--check")
    assert finished.status == 0, finished.err


def test_check_compares_a_users_output(source):
    assert "stale SPIR-V: out.spv" in refusal(source, "-o", "out.spv", "--check")
    assert files_written() == []
    vkattn_command("compile", source, "-o", "out.spv")
    assert vkattn_command("compile", source, "-o", "out.spv", "--check").status == 0
    source.write_text(SHADER.replace("/ 2", "/ 3"))
    assert "stale SPIR-V: out.spv" in refusal(source, "-o", "out.spv", "--check")


@pytest.mark.parametrize(("name", "line"), [("fill it.comp", 11), ("local.glsl", 5)])
def test_an_error_shows_file_and_line_and_leaves_no_output(source, compiler, name, line):
    Path("good.comp").write_text("#version 450\nvoid main() {}\n")
    broken = source.parent / name
    broken.write_text(broken.read_text() + "const int wrong = undeclared;\n")
    message = refusal("good.comp", source, "-o", "out")
    assert f" {broken.resolve()}:{line}:" in message.replace("\n", " ") and "undeclared" in message
    assert files_written() == []


def test_invalid_spirv_is_refused(source):
    source.write_text(
        "#version 450\n#extension GL_EXT_scalar_block_layout : require\n"
        "layout(binding = 0, scalar) buffer B { vec3 packed[]; };\nvoid main() { packed[1] = vec3(1); }\n"
    )
    assert "spirv-val failed" in refusal(source, "--no-optimize")
    assert files_written() == []


def test_a_missing_tool_says_what_to_install(source, tmp_path, monkeypatch):
    toolchain = toolchain_or_skip()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no shader compiler" in refusal(source) and "conda-forge shaderc" in refusal("copy", "-o", "copy.spv")
    (tmp_path / toolchain.compiler.name).symlink_to(toolchain.compiler)
    assert "spirv-tools" in refusal(source)


def test_a_compiler_that_is_too_old_says_what_to_install(source, compiler):
    source.write_text("#version 450\n#extension GL_KHR_from_the_future : require\nvoid main() {}\n")
    message = refusal(source)
    assert "too old" in message and "conda-forge shaderc" in message


def test_several_shaders_go_to_a_folder(source):
    assert vkattn_command("compile", source, "transpose_16", "-o", "out").status == 0
    assert files_written() == ["out/fill it.spv", "out/transpose_16.spv"]
    assert Path("out/transpose_16.spv").read_bytes()[:4] == b"\x03\x02\x23\x07"


def test_output_to_a_pipe_keeps_the_pipe(source):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert vkattn_command("compile", source, "-o", "pipe").status == 0
    assert reflect("piped", os.read(reader, 1 << 16)).workgroup_size({}) == (4, 1, 1)
    os.close(reader)
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--spec", "N=1"], "no constant N; the shader has M, negate, gain"),
        (["--spec", "M"], "NAME=VALUE"),
        (["--spec", "M=1.5"], "M takes a 32-bit int, not '1.5'"),
        (["--spec", "M=2147483648"], "M takes a 32-bit int"),
        (["--spec", "negate=2"], "true, false, 1 or 0"),
        (["--spec", "gain=1e60"], "gain takes a 32-bit float"),
        (["-D", "=1"], "NAME=VALUE"),
        (["-I", "nowhere"], "nowhere"),
        (["--path", "texture"], "use one of buffer, image"),
        (["--precision", "fp8"], "use one of fp32"),
        (["copy", "-o", "both.spv"], "give a folder"),
        (["elsewhere/fill it.comp"], "two shaders"),
        (["absent.comp"], "cannot read"),
        (["qk_cros"], "did you mean qk_cross?"),
        (["rearrange_q", "--path", "storage_image"], "Its paths are buffer"),
        (["-o", "my shaders é/fill it.comp"], "the source itself"),
        (["-o", "my shaders é/local.glsl/out.spv"], "cannot write"),
    ],
)
def test_bad_arguments_are_named(source, arguments, message):
    assert message in refusal(source, *arguments)
    assert files_written() == []


def test_spirv_is_reflected_with_no_compiler(source, monkeypatch):
    compiled = interface(source, "-o", "fill it.spv")
    monkeypatch.setenv("PATH", "")
    assert interface("fill it.spv") == compiled
    for options in ([], ["--reflect", "-o", "again.spv"], ["--reflect", "--spec", "M=1"]):
        assert "compiled already; it takes only --reflect" in refusal("fill it.spv", *options)
    Path("cut.spv").write_bytes(Path("fill it.spv").read_bytes()[:-4])
    assert "cut: the SPIR-V module is damaged (it is cut short)" in refusal("cut.spv", "--reflect")
    assert "cannot read" in refusal("absent.spv", "--reflect")
