"""`Shader` from sources and from SPIR-V, its compile errors, and its cache on disk."""

import codecs
import json
import os
import re
import shutil
import struct

import numpy as np
import pytest
from command_line import toolchain_or_skip, vkattn_command
from user_shaders import HEAD, SCALE, glsl, spirv_file, tool

from vkattn import InvalidArgumentError, Shader, ShaderCompileError, UnsupportedError, VkattnError, to_device

once = pytest.mark.once
FILL = "layout(binding = 0) buffer Out { float o[]; };\nvoid main() { o[0] = VALUE; }\n"


def value_of(shader):
    out = to_device(np.zeros(1, np.float32))
    shader(1, {"binding_0": out})
    return out.numpy().item()


def scaled(shader, binding="values", constant="THREADS", members=("count", "factor")):
    x = to_device(np.ones(4, np.float32))
    shader(1, {binding: x}, {constant: 3}, dict(zip(members, (4, 2.0), strict=True)))
    return x.numpy().tolist() == [2, 2, 2, 1]


@pytest.fixture
def without_tools(monkeypatch):
    return lambda: monkeypatch.setenv("PATH", "")


def test_the_commands_output_runs_with_no_compiler(tmp_path, without_tools):
    toolchain_or_skip()
    (tmp_path / "scale.comp").write_text(HEAD + SCALE)
    assert vkattn_command("compile", tmp_path / "scale.comp", "-o", tmp_path).status == 0
    words = np.fromfile(tmp_path / "scale.spv", "<u4")
    words.astype(">u4").tofile(tmp_path / "big-endian")
    without_tools()
    shader = Shader.from_file(str(tmp_path / "scale.spv"))
    assert shader.name == "scale" and scaled(shader) and scaled(shader, binding="Values")
    assert scaled(Shader.from_file(tmp_path / "big-endian"))
    with pytest.raises(ShaderCompileError, match="no shader compiler"):
        Shader.from_file(tmp_path / "scale.comp")
    with pytest.raises(InvalidArgumentError, match="compiled already"):
        Shader.from_file(tmp_path / "scale.spv", defines={"A": 1})


def test_stripped_spirv_goes_by_numbers(tmp_path):
    shader = Shader.from_file(spirv_file(tmp_path / "a.spv", SCALE, "-O"))
    assert (shader.bindings, shader.push_constants) == (("binding_0",), ("member_0", "member_1"))
    assert scaled(shader, "binding_0", "constant_0", shader.push_constants)


@pytest.mark.parametrize("minor", [0, 1, 2, 3])
def test_each_version_runs_or_is_named(tmp_path, device, minor):
    body = """layout(local_size_x_id = 0) in;
        layout(binding = 4) uniform U { vec4 gain; }; layout(binding = 7) buffer O { float o[]; };
        void main() { o[gl_LocalInvocationIndex] = gain.y * o.length(); }"""
    shader = Shader.from_file(spirv_file(tmp_path / "a.spv", body, "-g", f"--target-env=vulkan1.{minor}"))
    bindings = {"gain": to_device(np.float32([1, 2, 3, 4])), "o": to_device(np.zeros(3, np.float32))}
    if device.capabilities.api_version >= (1, minor):
        shader(1, bindings, {"local_size_x": 2})
        assert bindings["o"].numpy().tolist() == [6, 6, 0]
    else:
        with pytest.raises(UnsupportedError, match=f"SPIR-V 1.{minor + 3}, which needs Vulkan 1.{minor}"):
            shader(1, bindings)


def test_one_of_several_entry_points_is_chosen(tmp_path):
    bodies = {
        "first": FILL.replace("VALUE", "1"),
        "second": FILL.replace("VALUE", "2"),
        "third": "layout(push_constant) uniform P { int a, b; }; layout(binding = 0, r32f) uniform image2D i;"
        "void main() { imageStore(i, ivec2(a, b), vec4(0)); }",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.comp").write_text(HEAD + body)
        flags = ["--quiet", "--target-env", "vulkan1.1", "-e", name, "--source-entrypoint", "main"]
        tool("glslangValidator", *flags, "-o", tmp_path / name, tmp_path / f"{name}.comp")
    tool("spirv-link", "--target-env", "vulkan1.1", *(tmp_path / name for name in bodies), "-o", tmp_path / "all.spv")
    assert [value_of(Shader.from_file(tmp_path / "all.spv", entry_point=name)) for name in list(bodies)[:2]] == [1, 2]
    assert value_of(Shader.from_file(tmp_path / "second")) == 2
    reflected = json.loads(vkattn_command("compile", tmp_path / "all.spv", "--reflect").out)
    assert [(each["name"], len(each["push_constants"])) for each in reflected] == [
        ("all:first", 0),
        ("all:second", 0),
        ("all:third", 2),
    ]
    with pytest.raises(InvalidArgumentError, match="no entry point main; choose one of first, second, third"):
        Shader.from_file(tmp_path / "all.spv")


@once
def test_another_stage_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="no compute entry point; it is for the fragment stage"):
        Shader.from_file(spirv_file(tmp_path / "a.spv", "void main() {}", stage="fragment"))
    (tmp_path / "a.vert").write_text(HEAD + "void main() {}")
    with pytest.raises(UnsupportedError, match="only compute shaders"):
        Shader.from_file(tmp_path / "a.vert")


@once
def test_damaged_spirv_is_refused_with_no_tool(tmp_path, without_tools):
    body = SCALE.replace("void main", "void work") + "void main() { work(); }"
    code = spirv_file(tmp_path / "a.spv", body).read_bytes()
    without_tools()

    def load(data):
        (tmp_path / "b.spv").write_bytes(data)
        return Shader.from_file(tmp_path / "b.spv")

    for length in (*range(0, len(code), 4), 21):
        with pytest.raises(ShaderCompileError, match="^b: .*compile it again"):
            load(code[:length])
    for start in range(0, len(code) - 64, 16):
        for filling in (b"\0", b"\xff"):
            with pytest.raises(VkattnError):
                load(code[:start] + filling * 64 + code[start + 64 :])
    with pytest.raises(UnsupportedError, match="SPIR-V 1.9"):
        load(code[:4] + struct.pack("<I", 0x10900) + code[8:])
    with pytest.raises(ShaderCompileError, match="not SPIR-V"):
        load(HEAD.encode())


@once
def test_the_validator_finds_what_is_wrong_only_in_its_types(tmp_path):
    toolchain_or_skip()
    code = spirv_file(tmp_path / "a.spv", SCALE).read_bytes()
    float_product, integer_product = (struct.pack("<HH", opcode, 5) for opcode in (133, 132))
    (tmp_path / "a.spv").write_bytes(code.replace(float_product, integer_product))
    with pytest.raises(ShaderCompileError, match="a: spirv-val failed"):
        Shader.from_file(tmp_path / "a.spv")


@once
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_byte_order_marks_and_line_ends(tmp_path, mark):
    toolchain_or_skip()
    text = mark + (HEAD + '#include "value.glsl"\n' + FILL).replace("\n", "\r\n").encode()
    (tmp_path / "value.glsl").write_bytes(mark + b"#define VALUE \\\r\n 4\r\n")
    (tmp_path / "a.comp").write_bytes(text)
    assert value_of(Shader.from_file(tmp_path / "a.comp")) == 4
    assert value_of(Shader.from_glsl(text.decode(), include_dirs=[tmp_path])) == 4


@once
@pytest.mark.parametrize("compiler", ["glslc", "glslangValidator"])
def test_a_compile_error_shows_the_users_line(tmp_path, monkeypatch, compiler):
    for name in (compiler, "spirv-opt", "spirv-val"):
        (tmp_path / name).symlink_to(shutil.which(name) or pytest.skip(f"needs {name}"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ShaderCompileError, match=r"mine:4: .*undeclared.*\n +4 \| float x = psc\(M\);"):
        glsl('#include "common.glsl"\nvoid main() {\n    float x = psc(M);\n}\n', name="mine")
    (tmp_path / "part.glsl").write_text("\nint y = nothing;\n")
    with pytest.raises(ShaderCompileError, match=r"part.glsl:2: .*\n +2 \| int y = nothing;"):
        glsl('#include "part.glsl"\nvoid main() {}\n', include_dirs=tmp_path)


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defines": {"A B": 1}}, "not a macro's name"),
        ({"defines": {"A": None}}, "pass a number or one line"),
        ({"defines": ["A"]}, "defines is list"),
        ({"include_dirs": ["nowhere"]}, "nowhere, which is not a folder"),
        ({"include_dirs": 3}, "include_dirs is int"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"target_env": "opengl"}, "target_env is 'opengl'"),
        ({"name": 1}, "name is 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        glsl(SCALE, **options)


@once
def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShaderCompileError, match="cannot read .*absent.spv"):
        Shader.from_file(tmp_path / "absent.spv")


@once
class TestCache:
    @pytest.fixture(autouse=True)
    def counted_compiler(self, tmp_path, monkeypatch):
        """A glslc that logs each compilation."""
        real = shutil.which("glslc") or pytest.skip("needs glslc")
        self.log, self.wrapper, self.cache = tmp_path / "log", tmp_path / "glslc", tmp_path / "cache"
        self.log.touch()
        self.wrapper.write_text(f'#!/bin/sh\n[ "$1" = --version ] || echo >> "{self.log}"\nexec "{real}" "$@"\n')
        self.wrapper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("VKATTN_CACHE_DIR", str(self.cache))

    def value_and_compilations(self, body=FILL, **options):
        return value_of(glsl(body, **options)), len(self.log.read_text())

    def test_it_is_keyed_by_all_that_matters(self, tmp_path):
        near, far = tmp_path / "near", tmp_path / "far"
        near.mkdir(), far.mkdir()
        (far / "outer.glsl").write_text('#include "inner.glsl"\n')
        (far / "inner.glsl").write_text("#define VALUE 1 + MORE\n")

        def build(body=FILL, more=0, **options):
            body = '#include "outer.glsl"\n' + body
            return self.value_and_compilations(body, include_dirs=[near, far], defines={"MORE": more}, **options)

        assert [build(), build(name="other")] == [(1, 1), (1, 1)]
        assert build(more=0.5) == (1.5, 2)
        assert build(FILL.replace("= ", "= 7 * ")) == (7, 3)
        (far / "inner.glsl").write_text("#define VALUE 2 + MORE\n")
        assert build() == (2, 4)
        (near / "outer.glsl").write_text("#define VALUE 3\n")
        assert build() == (3, 5)
        self.wrapper.write_text(self.wrapper.read_text() + "# a new release\n")
        assert [build(), build()] == [(3, 6), (3, 6)]

    def test_a_damaged_or_misplaced_entry_is_rebuilt(self):
        for value in (1, 2):
            self.value_and_compilations(defines={"VALUE": value})
        one, other = self.cache.glob("shaders/*")
        one.write_bytes(other.read_bytes())
        other.write_bytes(other.read_bytes()[:-4] + b"oops")
        got = [self.value_and_compilations(defines={"VALUE": value}) for value in (1, 2, 1, 2)]
        assert got == [(1, 3), (2, 4), (1, 4), (2, 4)]

    def test_an_unwritable_cache_is_no_error(self):
        self.cache.write_text("a file, where a folder should be")
        assert [self.value_and_compilations(defines={"VALUE": 5}) for _ in range(2)] == [(5, 1), (5, 2)]

    def test_it_is_bounded(self, monkeypatch):
        monkeypatch.setattr("vkattn.core.shader_cache.MOST_ENTRIES", 4)
        for value in range(7):
            glsl(FILL, defines={"VALUE": value})
        assert 1 <= len(list(self.cache.glob("shaders/*"))) <= 4
