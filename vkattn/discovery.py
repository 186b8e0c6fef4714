"""Finds what each folder of the package declares, so that a new operation needs no entry in a central table."""

import importlib
from pathlib import Path
from types import ModuleType


def modules_named(name: str) -> dict[str, ModuleType]:
    """Every module called `name` in the package, by the name of its folder."""
    package = Path(__file__).parent
    folders = sorted(path.parent.relative_to(package.parent) for path in package.rglob(f"{name}.py"))
    return {folder.name: importlib.import_module(".".join((*folder.parts, name))) for folder in folders}
