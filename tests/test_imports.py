"""Imports run down the table of layers in docs/architecture.md, and shaders/ and tests/ have the package's folders."""

import ast
import re
from pathlib import Path

import pytest

import vkattn

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "vkattn"
SOURCES = sorted(PACKAGE.rglob("*.py"))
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
            if (own == "integrations" and name in PUBLIC) or (own == "models" and name == "vkattn"):
                continue
            if package == "vkattn" and other != own and depth[other] <= depth[own]:
                upward.append(f"{source.relative_to(ROOT)} imports {name}")
    assert upward == []


def test_the_transformers_integration_needs_only_the_public_api_and_the_pytorch_guards():
    sources = (ROOT / "vkattn/integrations/transformers").glob("*.py")
    ours = {name for source in sources for name in imported_names(source) if name.startswith("vkattn.")}
    assert "vkattn.attention" in ours
    assert {
        name for name in ours - PUBLIC if not name.startswith(("vkattn.integrations.", "vkattn.core.torch_calls."))
    } == set()


def test_the_integrations_reach_the_device_only_through_the_public_api():
    """Beside it they have only what runs on the host: reading arrays, checking arguments, and tables of facts."""
    on_host = ("core.arguments", "core.arrays", "core.host_arrays", "core.torch_calls", "ops.linear.formats")
    allowed = tuple(f"vkattn.{name}." for name in (*on_host, "dtypes", "errors", "integers", "integrations"))
    allowed += ("vkattn.ops.attention.shapes.MOST_HEAD_DIM",)
    names = {name for source in PACKAGE.glob("integrations/**/*.py") for name in imported_names(source)}
    assert {name for name in names - PUBLIC if name.startswith("vkattn.") and not name.startswith(allowed)} == set()


def test_the_models_reach_the_device_only_through_the_public_api():
    """They write `vkattn.linear` as a user does. The rest runs on the host: argument checks, facts and files."""
    on_host = ("core.arguments", "ops.linear.formats", "runtime.disk_cache", "dtypes", "errors", "integers", "models")
    on_host += ("ops.cache.storage.row_size", "ops.cache.storage.storage_dtype")
    sources = list(PACKAGE.glob("models/*.py"))
    imported = {name for source in sources for name in imported_names(source) if name.startswith("vkattn.")}
    assert {name for name in imported if not name.startswith(tuple(f"vkattn.{each}" for each in on_host))} == set()
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text(encoding="utf-8")))]
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "vkattn"}
    assert "linear" in named and named <= {*vkattn.__all__, "__version__"}


def module_of(name):
    """The file that an imported name comes from: the module itself, or the one that defines it."""
    path = ROOT.joinpath(*name.split("."))
    candidates = (file for stem in (path, path.parent) for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return next(file for file in candidates if file.is_file())


def reached_from(source):
    """The package's modules that `source` imports, directly or not, as paths below vkattn/."""
    reached, pending = set(), [source]
    while pending:
        found = {module_of(name) for name in imported_names(pending.pop()) if name.split(".")[0] == "vkattn"}
        pending += found - reached
        reached |= found
    return {path.relative_to(PACKAGE).as_posix() for path in reached}


def test_planners_cannot_reach_a_device():
    """Of the runtime they know only `Capabilities` and `Vendor`, which also rules out tensors and launches."""
    planners = [source for source in SOURCES if "plan" in (source.stem, source.parent.name)]
    assert {source.relative_to(PACKAGE).parts[0] for source in planners} >= {"ops", "ports"}
    assert "runtime/device.py" in reached_from(PACKAGE / "ops/linear/launchers.py")
    impure = {
        f"{planner.relative_to(PACKAGE)} reaches {module}"
        for planner in planners
        for module in reached_from(planner)
        if module.startswith("runtime/") and module not in ("runtime/capabilities.py", "runtime/vendors.py")
    }
    assert sorted(impure) == []


@pytest.mark.parametrize("port", sorted(path.parent.name for path in PACKAGE.glob("ports/*/__init__.py")))
def test_a_port_imports_no_other(port):
    reached = set().union(*map(reached_from, PACKAGE.glob(f"ports/{port}/**/*.py")))
    assert {found[1] for module in reached if (found := re.match(r"ports/(\w+)/", module))} == {port}


def folders(top, *patterns):
    """Those below `top` that hold such files."""
    return {path.parent.relative_to(top).as_posix() for pattern in patterns for path in top.rglob(pattern)} - {"."}


def test_shaders_mirror_the_package():
    """Each folder of kernels is compiled by the `variants.py` of the package's folder of that name."""
    assert folders(ROOT / "shaders", "*.comp", "*.glsl") - {"include"} == folders(PACKAGE, "variants.py")


def test_tests_mirror_the_package():
    """Tests lie in folders that the package has. Each layer, operation and port has one; their subfolders need not."""
    tested, packages = folders(ROOT / "tests", "test_*.py"), folders(PACKAGE, "__init__.py")
    assert tested <= packages
    assert {name for name in packages if re.fullmatch(r"(ops/|ports/)?\w+", name)} - {"ops"} <= tested
