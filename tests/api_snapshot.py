"""Describes what users of vkattn can rely on, by asking the package and its command line.

Run as a program from the root of a release's checkout, it prints that release's snapshot for test_released_api.py.
A snapshot is {section: {name: promise}}, and a promise is a signature in parentheses, or else a set of words.
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from command_line import vkattn_command

import vkattn

ROOT = Path(vkattn.__file__).parents[1]
INTEGRATIONS = {"torch": "torch", "transformers": "transformers", "onnx": "onnx", "distributed": "torch"}


def manual():
    """The pages that say which members of a class are public."""
    pages = ("api", "integrations")
    return "\n".join((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8") for page in pages)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def _is_ours(kind):
    return kind.__module__.startswith("vkattn")


def members(name, owner, text):
    """Only the members that `text` names are public. Those inherited from another library are that library's."""
    kind = owner if inspect.isclass(owner) else type(owner)
    foreign = {each for base in kind.__mro__ if not _is_ours(base) for each in vars(base)}
    found = {}
    for member in sorted({*dir(owner)} - (foreign - {*vars(kind)})):
        if member in ("__enter__", "__exit__") or re.search(rf"[`.](?!_){member}\b", text):
            is_method = inspect.isroutine(getattr(kind, member, None)) and not member.startswith("_")
            found[f"{name}.{member}"] = signature(getattr(kind, member)) if is_method else ""
    return found


def exported(module, text):
    found = {}
    for name in filter(partial(hasattr, module), module.__all__):
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = signature(value)
            continue
        bases = {base.__name__ for kind in value.__mro__ if _is_ours(kind) for base in kind.__bases__}
        found[name] = " ".join(sorted(base for base in bases - {"object"} if not base.startswith("_")))
        if dataclasses.is_dataclass(value):
            found[f"{name} fields"] = " ".join(field.name for field in dataclasses.fields(value))
        elif not issubclass(value, Exception):
            if f"{name}(" in text:
                found[f"{name}()"] = signature(value)
            found |= members(name, value, text)
    return found


def integration(name, text):
    return exported(importlib.import_module(f"vkattn.integrations.{name}"), text)


def attributes(text):
    """Those that only an instance has, and the members of classes that users get but never name."""
    device, x = vkattn.default_device(), np.ones((1, 32), np.float32)
    weight, tensor = vkattn.QuantizedWeight.from_bytes(x, x.shape, "F32"), vkattn.to_device(x)
    with device.capture() as graph:
        vkattn.linear(tensor, weight)
    with device.profile() as profile:
        graph.replay()
    named = {type(each).__name__: each for each in (device, weight, tensor, vkattn.KVCache(1, 1, 32))}
    found = {}
    for name, owner in named.items():
        found[name] = " ".join(member.partition(".")[2] for member in members(name, owner, text))
    returned = {"graph": graph, "profile": profile, "record": profile.records[0], "statistics": device.statistics()}
    for name, owner in returned.items():
        found |= members(name, owner, text)
    return found


_FRESH_PROCESS = """
import json, os, sys
import numpy as np

read, lookup = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: (read.add(name), lookup(self, name))[1]
import vkattn

reachable = [name for name in sys.argv[1:] if hasattr(vkattn, name)]
vkattn.attention(*np.ones((3, 1, 1, 1, 8), np.float32))
print(json.dumps([reachable, sorted(name for name in read if name.startswith("VKATTN_"))]))
"""


def fresh_process(text):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "VKATTN_BACKEND": "vulkan"}
    command = [sys.executable, "-c", _FRESH_PROCESS, "kernels", "integrations"]
    modules, variables = json.loads(subprocess.check_output(command, env=environment))
    return {"modules after `import vkattn`": " ".join(modules), "environment variables": " ".join(variables)}


def kernel_values(text):
    """A value is taken unless it is an invalid argument: a route may well refuse this device or call."""
    x, cache = np.ones((1, 1, 1, 8), np.float32), vkattn.KVCache(1, 1, 8, dtype="float32")
    cache.append(x, x)
    weight = vkattn.QuantizedWeight.from_bytes(bytes(176), (1, 256), "Q5_K")
    layer = dict.fromkeys(("q_weight", "k_weight", "v_weight", "out_weight"), np.eye(8, dtype=np.float32))
    calls = {
        "attention": partial(vkattn.attention, x, x, x),
        "KVCache.attend": partial(cache.attend, x),
        "multihead_attention": partial(vkattn.multihead_attention, x[0], num_heads=1, **layer),
        "linear": partial(vkattn.linear, np.ones((1, 256), np.float32), weight),
    }

    def takes(call, value):
        try:
            call(kernel=value)
        except vkattn.VkattnError as error:
            return isinstance(error, vkattn.UnsupportedError)
        return True

    assert not any(takes(call, "nonsense") for call in calls.values())
    words = sorted(set(re.findall(r"\w+", text)))
    return {name: " ".join(word for word in words if takes(call, word)) for name, call in calls.items()}


def _help(*command):
    return re.sub(r"\x1b\[[\d;]*m", "", vkattn_command(*command, "--help").out)


def commands(text):
    """An option that takes a value ends in `=`. With --help first, no command runs."""
    found = {}
    for command in sorted(set(re.findall(r"\w+", _help()))):
        if page := _help(command):
            words = [f"argument{i + 1}" for i in range(len(re.search(r"\[OPTIONS\](.*)", page)[1].split()))]
            for flag in sorted(set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", page)) - {"--help"}):
                status, _, complaint = vkattn_command(command, "--help", flag)
                if status == 0:
                    words.append(flag)
                elif "requires an argument" in complaint:
                    words.append(f"{flag}=")
            found[command] = " ".join(words)
    return found


def _listed(*arguments):
    return [row.split()[0] for row in vkattn_command("compile", "--list", *arguments).out.splitlines()[1:]]


def _kernels_of(variants):
    return dict.fromkeys(variant.partition(".")[0] for variant in variants)


def declared_names(include):
    """The macros, functions and constants that a shader gets from this include, and from those that it includes."""
    text = include.read_text(encoding="utf-8")
    names = set(re.findall(r"^(?:#define (?!VKATTN_)|const \w+ |\w+ (?=\w+\())(\w+)", text, re.M))
    return names.union(*(declared_names(include.parent / name) for name in re.findall(r'#include "(.+)"', text)))


def shaders(text):
    """In the name of a variant, * stands for its kernel."""
    found, variants = {}, {kernel: _listed(kernel) for kernel in _kernels_of(_listed())}
    folders = [folder.name for folder in (ROOT / "vkattn" / "spirv").iterdir()]
    for group in sorted({*folders, *re.findall(r'"group (\w+)"', text)}):
        listed = set(_listed(group))
        found[f"group {group}"] = " ".join(kernel for kernel, own in variants.items() if listed >= set(own))
    for kernel, own in variants.items():
        found[f"kernel {kernel}"] = " ".join("*" + variant.removeprefix(kernel) for variant in own if _listed(variant))
    for kernel in sorted(set(vkattn.kernels.__all__) & set(variants)):
        constants = json.loads(vkattn_command("compile", kernel, "--reflect").out)["constants"]
        found[f"--spec of {kernel}"] = " ".join(constant["name"] for constant in constants)
    rows = [row.split() for row in vkattn_command("compile", "--list").out.splitlines()[1:]]
    words = sorted({word for _, path, precisions, *_ in rows for word in re.findall(r"\w+", f"{path} {precisions}")})
    for option in ("--path", "--precision"):
        found[option] = " ".join(word for word in words if _listed(option, word))
    found["includes"] = " ".join(sorted(path.name for path in (ROOT / "shaders" / "include").iterdir()))
    for include in sorted((ROOT / "shaders" / "include").iterdir()):
        found[f"names in {include.name}"] = " ".join(sorted(declared_names(include)))
    return found


# Each takes a text in which to look for names to try: the manual to make a snapshot, and the snapshot to check it.
SECTIONS = {
    "vkattn": partial(exported, vkattn),
    "vkattn.kernels": partial(exported, vkattn.kernels),
    **{f"vkattn.integrations.{name}": partial(integration, name) for name in INTEGRATIONS},
    "attributes": attributes,
    "a new process": fresh_process,
    "kernel=": kernel_values,
    "commands": commands,
    "vkattn compile": shaders,
}

if __name__ == "__main__":
    print(json.dumps({name: describe(manual()) for name, describe in SECTIONS.items()}, indent=2))
