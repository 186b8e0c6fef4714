"""What was released keeps working: each snapshot in tests/data/released is a subset of today's API."""

import ast
import json
import re
from pathlib import Path

import pytest
from api_snapshot import INTEGRATIONS, SECTIONS

import vkattn

pytestmark = pytest.mark.once

SNAPSHOTS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted((Path(__file__).parent / "data" / "released").glob("*.json"))
}


def parameters(signature):
    """{name: (kind, position, default)}"""
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for position, (each, default) in enumerate(zip(positional, defaults, strict=True)):
        kind = "positional" if each in arguments.posonlyargs else "either"
        found[each.arg] = (kind, position, default and ast.unparse(default))
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[each.arg] = ("keyword", None, default and ast.unparse(default))
    for stars, each in (("*", arguments.vararg), ("**", arguments.kwarg)):
        if each:
            found[stars] = (stars, None, "empty")
    return found


def keeps(released, current):
    if not released.startswith("("):
        return set(released.split()) <= set(current.split())
    if not current.startswith("("):
        return False
    old, new = parameters(released), parameters(current)
    return old.items() <= new.items() and all(new[name][2] is not None for name in new.keys() - old.keys())


def broken_promises(release, section):
    released = SNAPSHOTS[release][section]
    text = json.dumps(released)
    current = SECTIONS[section](text + "".join(f" `{word}`" for word in re.findall(r"\w+", text)))
    return [
        f"{name} was {promise!r}, and is {repr(current[name]) if name in current else 'gone'}"
        for name, promise in released.items()
        if name not in current or not keeps(promise, current[name])
    ]


@pytest.mark.parametrize(("release", "section"), [(name, each) for name in SNAPSHOTS for each in SNAPSHOTS[name]])
def test_nothing_released_is_lost(release, section):
    if library := INTEGRATIONS.get(section.removeprefix("vkattn.integrations.")):
        pytest.importorskip(library)
    assert broken_promises(release, section) == []


@pytest.mark.parametrize(
    ("owner", "name", "section", "named"),
    [
        (vkattn.KVCache, "truncate", "vkattn", "KVCache.truncate"),
        (vkattn.Tensor, "ndim", "vkattn", "Tensor.ndim"),
        (vkattn.kernels, "rearrange_q", "vkattn.kernels", "rearrange_q"),
    ],
)
def test_a_removal_is_found(monkeypatch, owner, name, section, named):
    monkeypatch.delattr(owner, name)
    [complaint] = broken_promises("43f696f", section)
    assert complaint.startswith(f"{named} was") and complaint.endswith("gone")


@pytest.mark.parametrize(
    ("current", "kept"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a, b=1, d=2, *, e=3, c=None, **more)", True),
        ("(a, *, c=None)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, b=True, *, c=None)", False),
        ("(a, d=2, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(current, kept):
    assert keeps("(a, b=1, *, c=None)", current) == kept


def test_a_set_of_words_may_only_grow():
    assert keeps("--list -o=", "-o= --new --list")
    assert not keeps("--list -o=", "--list -o")
