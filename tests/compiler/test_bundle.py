"""The committed SPIR-V, and the manifests that tie it to its sources."""

import dataclasses
import json

import pytest
from command_line import toolchain_or_skip, vkattn_command

from vkattn import ShaderCompileError
from vkattn.cli.shader_catalog import GROUPS
from vkattn.cli.shader_selection import all_variants
from vkattn.compiler.build import build
from vkattn.compiler.library import SHADER_DIR, SPIRV_DIR, load_module
from vkattn.compiler.variant import Variant
from vkattn.runtime.capabilities import FEATURES

pytestmark = pytest.mark.once


def test_committed_spirv_is_fresh(monkeypatch):
    monkeypatch.setenv("PATH", "")  # the check needs no compiler
    finished = vkattn_command("compile", "--check")
    assert finished.status == 0, finished.err
    assert {file.parent.name for file in SPIRV_DIR.glob("*/*")} == GROUPS.keys()


def test_committed_spirv_is_under_8_mb():
    assert 0 < sum(path.stat().st_size for path in SPIRV_DIR.rglob("*") if path.is_file()) < 8_000_000


def test_every_variant_follows_the_dispatchers_rules():
    names = [variant.name for variant in all_variants()]
    assert len(set(names)) == len(names)
    for module in map(load_module, names):
        assert module.features <= FEATURES, module.name
        assert [(b.set, b.index) for b in module.bindings] == [(0, i) for i in range(len(module.bindings))], module.name
        assert [c.id for c in module.constants.values()] == list(range(len(module.constants))), module.name
        assert all(member.offset + 4 <= 128 for member in module.push_constants), module.name
        assert b".comp" not in module.code and b".glsl" not in module.code, module.name


@pytest.mark.parametrize("group", GROUPS)
def test_the_same_compiler_gives_the_same_bytes(group):
    toolchain, variant = toolchain_or_skip(), GROUPS[group][0]
    recorded = json.loads((SPIRV_DIR / group / "manifest.json").read_text())[variant.name]["compiler"]
    if recorded != toolchain.version:
        pytest.skip(f"needs {recorded}")
    assert build(toolchain, variant, SHADER_DIR) == load_module(variant.name).code


def test_an_unknown_variant_is_named():
    with pytest.raises(ShaderCompileError, match="no compiled shader absent"):
        load_module("absent")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A compiled project of two variants, in place of the bundled one. Only `deep` includes inner.glsl."""
    toolchain_or_skip()
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "outer.glsl").write_text('#include "inner.glsl"\n')
    (tmp_path / "include" / "inner.glsl").write_text("const int ANSWER = 1;\n")
    (tmp_path / "deep.comp").write_text('#version 450\n#include "outer.glsl"\nvoid main() {}\n')
    (tmp_path / "flat.comp").write_text("#version 450\nvoid main() {}\n")
    groups = {"toy": [Variant("deep", "deep.comp"), Variant("flat", "flat.comp")]}
    monkeypatch.setattr("vkattn.cli.shader_selection.GROUPS", groups)
    for name, value in {"GROUPS": groups, "SHADER_DIR": tmp_path, "SPIRV_DIR": tmp_path / "spirv"}.items():
        monkeypatch.setattr(f"vkattn.cli.compile.{name}", value)
    assert vkattn_command("compile").err.count("compiled") == 2
    return tmp_path, groups["toy"]


CHANGES = {
    "source": lambda root, _: (root / "deep.comp").write_text("#version 460\nvoid main() {}\n"),
    "nested include": lambda root, _: (root / "include" / "inner.glsl").write_text("const int ANSWER = 2;\n"),
    "shadowing include": lambda root, _: (root / "outer.glsl").write_text("\n"),
    "define": lambda _, table: table.__setitem__(0, dataclasses.replace(table[0], defines={"FAST": 1})),
    "target": lambda _, table: table.__setitem__(0, dataclasses.replace(table[0], target="vulkan1.2")),
    "altered module": lambda root, _: (root / "spirv" / "toy" / "deep.spv").write_bytes(b"other"),
    "missing module": lambda root, _: (root / "spirv" / "toy" / "deep.spv").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_makes_just_its_variant_stale(project, change):
    CHANGES[change](*project)
    check = vkattn_command("compile", "--check")
    assert check.status == 1 and "stale SPIR-V: deep;" in check.err
    rebuilt = vkattn_command("compile").err
    assert "compiled deep" in rebuilt and "compiled flat" not in rebuilt
    assert vkattn_command("compile", "--check").status == 0


def test_a_checkout_with_crlf_is_still_fresh(project):
    source = project[0] / "deep.comp"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert vkattn_command("compile", "--check").status == 0


def test_orphans_fail_the_check_and_are_removed(project):
    root, table = project
    del table[0]
    assert "deep (no longer a variant)" in vkattn_command("compile", "--check").err
    assert vkattn_command("compile").status == 0
    assert sorted(path.name for path in (root / "spirv" / "toy").iterdir()) == ["flat.spv", "manifest.json"]
    assert vkattn_command("compile", "--check").status == 0


def test_a_damaged_manifest_is_rebuilt(project):
    (project[0] / "spirv" / "toy" / "manifest.json").write_text("<<<<<<< HEAD")
    assert "deep, flat" in vkattn_command("compile", "--check").err
    assert vkattn_command("compile").err.count("compiled") == 2
