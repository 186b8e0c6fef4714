"""Checks the numbers that a user gives a shader: its grid, specialization constants and push constants."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from vkattn.compiler.module import PACK_CODES, Module, Scalar, ScalarType
from vkattn.compiler.user_module import UserModule
from vkattn.core.arguments import as_integer, integer
from vkattn.errors import InvalidArgumentError

_FLOATS = ("float", "float16_t", "double")


def by_name(argument: str, given: object) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"{argument} is {type(given).__name__}; pass a dict, keyed by name")
    for key in given:
        if not isinstance(key, str):
            raise InvalidArgumentError(f"{argument} has the key {key!r}; pass a name")
    return given


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's number, and anything else as it is."""
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0 else value


def unknown(shader: str, what: str, name: str, known: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(f"{shader} has no {what} {name}; it has {', '.join(known) or 'none'}")


def checked_groups(groups: object) -> tuple[int, int, int]:
    is_sequence = isinstance(groups, tuple | list) or (isinstance(groups, np.ndarray) and groups.ndim == 1)
    counts: Any = groups if is_sequence else (groups,)
    if not 1 <= len(counts) <= 3:
        raise InvalidArgumentError(f"groups is {groups!r}; pass one to three numbers of workgroups")
    x, y, z = (integer("groups", count, 0, None) for count in (*counts, 1, 1)[:3])
    return x, y, z


def checked_constants(user: UserModule, given: object) -> dict[str, Scalar]:
    """By each constant's own name."""
    module, values = user.module, dict[str, Scalar]()
    for key, value in by_name("constants", given).items():
        name = user.constant_names.get(key)
        if name is None:
            raise unknown(module.name, "constant", key, module.constants)
        checked = _scalar("the constant", key, value, module.constants[name].type)
        if values.setdefault(name, checked) is not checked and values[name] != checked:
            raise InvalidArgumentError(f"the constant {name} is given two values, one of them as {key}; pass one")
    return values


def checked_push(module: Module, given: object) -> dict[str, Scalar]:
    """One value for each scalar of the block, named as reflection names it."""
    types = {member.name: member.type for member in module.push_constants}
    values = {}
    for key, value in by_name("push", given).items():
        for name, scalar in _flattened(key, value):
            if name not in types:
                raise _misfit(module, name, f"push gives {name}")
            # A block has no booleans in SPIR-V: GLSL's are uints there.
            is_flag = types[name] == "uint" and isinstance(scalar, bool)
            values[name] = _scalar("the push constant", name, int(scalar) if is_flag else scalar, types[name])
    if len(values) < len(types):
        name = next(name for name in types if name not in values)
        if any(_member(other) == _member(name) for other in values):
            raise _misfit(module, name, f"push lacks {name}")
        missing = dict.fromkeys(_member(name) for name in types if name not in values)
        raise InvalidArgumentError(f"push lacks {', '.join(missing)}, which {module.name} declares")
    return values


def push_members(module: Module) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_member(scalar.name) for scalar in module.push_constants))


def _member(name: str) -> str:
    return re.split(r"[.\[]", name)[0]


def _misfit(module: Module, name: str, fault: str) -> InvalidArgumentError:
    member = _member(name)
    parts = [scalar.name for scalar in module.push_constants if _member(scalar.name) == member]
    if not parts:
        return unknown(module.name, "push constant", member, push_members(module))
    extent = "one number" if parts == [member] else f"{parts[0]} to {parts[-1]}"
    return InvalidArgumentError(f"{fault}, but in {module.name}, {member} is {extent}")


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value := plain(value), (int, float)):
        yield name, value
    elif isinstance(value, list | tuple | np.ndarray) and len(value):
        for index, part in enumerate(value):
            yield from _flattened(f"{name}[{index}]", part)
    elif isinstance(value, Mapping) and value:
        for key, part in value.items():
            yield from _flattened(f"{name}.{key}", part)
    else:
        yield name, value


def _scalar(what: str, name: str, value: Any, kind: ScalarType) -> Scalar:
    value, code = plain(value), "<" + PACK_CODES[kind]
    try:
        if kind == "bool":
            if isinstance(value, int) and value in (0, 1):
                return bool(value)
        elif kind in _FLOATS:
            if isinstance(value, (float, int)) and not isinstance(value, bool):
                struct.pack(code, float(value))
                return float(value)
        elif (whole := as_integer(value)) is not None:
            struct.pack(code, whole)
            return whole
    except (struct.error, OverflowError):
        raise InvalidArgumentError(f"{what} {name} is {value!r}, which is out of range for its type, {kind}") from None
    wanted = "True or False" if kind == "bool" else "a number" if kind in _FLOATS else "an integer"
    raise InvalidArgumentError(f"{what} {name} is {value!r}, but its type is {kind}; pass {wanted}")
