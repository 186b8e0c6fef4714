"""Imports run one way, down the table of layers in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import vkattn

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "vkattn").rglob("*.py"))
PUBLIC = {f"vkattn.{name}" for name in vkattn.__all__}


def depths():
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("\n## ")[1]
    rows = re.findall(r"^\| (`.+?) \|", section, re.M)
    return {layer: depth for depth, row in enumerate(rows) for layer in re.findall(r"`(\w+)`", row)}


def layer_of(source):
    return source.relative_to(ROOT).parts[1].removesuffix(".py")


def imported_names(source):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_table_has_every_layer():
    assert set(depths()) == set(map(layer_of, SOURCES))


def test_imports_run_downwards():
    depth, upward = depths(), []
    for source in SOURCES:
        own = layer_of(source)
        for name in imported_names(source):
            package, *rest = name.split(".")
            other = rest[0] if rest and rest[0] in depth else "__init__"
            if own == "integrations" and name in PUBLIC:
                continue
            if package == "vkattn" and other != own and depth[other] <= depth[own]:
                upward.append(f"{source.relative_to(ROOT)} imports {name}")
    assert upward == []


def test_the_transformers_integration_needs_only_the_public_api():
    sources = (ROOT / "vkattn/integrations/transformers").glob("*.py")
    ours = {name for source in sources for name in imported_names(source) if name.startswith("vkattn.")}
    assert "vkattn.attention" in ours
    assert {name for name in ours - PUBLIC if not name.startswith("vkattn.integrations.")} == set()
