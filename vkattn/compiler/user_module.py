"""A user's SPIR-V, checked and rewritten to the conventions of the bundled shaders, which the back ends expect.

Those are: one entry point called main, storage buffers only, and bindings and constants numbered from 0 in set 0.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from vkattn.compiler import integrity, rewrite
from vkattn.compiler.declarations import Declarations, EntryPoint
from vkattn.compiler.module import Binding, Module, Scalar, SpecConstant
from vkattn.compiler.reflection import features_of, module_of, sizes_of, unknown_capabilities
from vkattn.compiler.slots import Block, Slot, least_bytes, slots_of
from vkattn.compiler.spirv import Storage, header_of, reading
from vkattn.compiler.usage import usage_of
from vkattn.errors import InvalidArgumentError, UnsupportedError

_COMPUTE = 5
_STAGES = {0: "vertex", 1: "tessellation", 2: "tessellation", 3: "geometry", 4: "fragment", 6: "OpenCL"}
_VULKAN_FOR_SPIRV = {(1, minor): (1, 1) for minor in range(4)} | {(1, 4): (1, 2), (1, 5): (1, 2), (1, 6): (1, 3)}
# The Vulkan version that has each extension, or (1, 1) where its capabilities decide.
_EXTENSIONS = {
    "SPV_KHR_16bit_storage": (1, 1),
    "SPV_KHR_8bit_storage": (1, 1),
    "SPV_KHR_bfloat16": (1, 1),
    "SPV_KHR_cooperative_matrix": (1, 1),
    "SPV_KHR_storage_buffer_storage_class": (1, 1),
    "SPV_KHR_variable_pointers": (1, 1),
    "SPV_KHR_vulkan_memory_model": (1, 1),
    "SPV_KHR_no_integer_wrap_decoration": (1, 2),
    "SPV_KHR_non_semantic_info": (1, 3),
}
_MOST_BINDINGS = 32  # what every driver's push descriptors hold


class Length(NamedTuple):
    """A `.length()`, and the constant that stands for it."""

    constant: str
    slot: Slot
    block: Block


class UserModule:
    """`module` is what a back end runs; `as_declared` has the user's own numbers. `slots` has unused bindings too."""

    def __init__(self, name: str, code: bytes, entry_point: str | None) -> None:
        with reading(name):
            integrity.check_whole(code)
            declared = Declarations(code)
            entry = _choose_entry_point(name, declared, entry_point)
            self.vulkan_version, self.version_reason = _vulkan_version(name, code, declared)
            integrity.check_structure(code, declared)
            code = rewrite.bake(rewrite.keep_entry_point(code, entry), {})
            self._declarations = declarations = Declarations(code)
            self._usage = usage_of(code, entry.function, {variable.id for variable in declarations.variables})
            if len(declared.entry_points) > 1:
                declarations.variables = [each for each in declarations.variables if each.id in self._usage.used]
            self.slots = slots_of(name, declarations, self._usage)
            self.as_declared = module_of(name, code, declarations)
            self.module = self._renumbered(self.as_declared)
            self.constant_names = self._constant_names()
        self.slots_by_name: dict[str, list[Slot]] = {}
        for slot in self.slots:
            for alias in slot.aliases:
                self.slots_by_name.setdefault(alias, []).append(slot)
        self.slots_by_name |= {slot.name: [slot] for slot in self.slots}
        self.lengths = [
            Length(f"{slot.name}.length({index or ''})", slot, block)
            for slot in self.slots
            for index, block in enumerate(slot.blocks)
            if block.variable in self._usage.lengths.values()
        ]

    def least_bytes(self, constants: Mapping[str, Scalar]) -> dict[str, int]:
        """The size of each buffer's fixed members. Raises if `constants` leave a workgroup or an array empty."""
        declarations, name = self._declarations, self.module.name
        with reading(name):
            sizes = sizes_of(declarations, self.as_declared.constants, constants)
            values = {key: constants.get(key, constant.default) for key, constant in self.module.constants.items()}
            if min(sizes.workgroup()) < 1:
                raise InvalidArgumentError(f"the constants {values} give {name} a workgroup of {sizes.workgroup()}")
            if not all(0 < count < 2**31 for count in sizes.array_lengths()):
                raise InvalidArgumentError(f"the constants {values} give {name} an array with no elements")
            for _, block, storage in declarations.variables:
                if (
                    storage == Storage.PUSH_CONSTANT
                    and least_bytes(declarations, sizes, block) > self.module.push_bytes
                ):
                    raise UnsupportedError(f"the constants {values} enlarge the push constants of {name}; use a buffer")
            return {
                slot.name: max(least_bytes(declarations, sizes, variable.type) for variable in slot.variables)
                for slot in self.slots
                if slot.blocks
            }

    @functools.cached_property
    def with_constant_lengths(self) -> Module:
        """`module` with a specialization constant for each of `lengths`, for where a descriptor's size cannot tell."""
        module, first = self.module, len(self.module.constants)
        ids = {length.block.variable: first + index for index, length in enumerate(self.lengths)}
        code = rewrite.specialize_lengths(module.code, {result: ids[of] for result, of in self._usage.lengths.items()})
        added = {name: SpecConstant(name, ids[block.variable], "uint", 0) for name, _, block in self.lengths}
        return dataclasses.replace(module, code=code, constants={**module.constants, **added})

    def _renumbered(self, module: Module) -> Module:
        used = [slot for slot in self.slots if slot.used]
        if len(used) > _MOST_BINDINGS:
            raise UnsupportedError(f"{module.name} uses {len(used)} bindings; the most is {_MOST_BINDINGS}")
        bindings = tuple(Binding(slot.name, index, slot.kind, slot.written) for index, slot in enumerate(used))
        indices = {variable.id: index for index, slot in enumerate(used) for variable in slot.variables}
        ids = {constant.id: index for index, constant in enumerate(module.constants.values())}
        return dataclasses.replace(
            module,
            code=rewrite.uniforms_as_storage(rewrite.renumber(module.code, indices, ids)),
            bindings=bindings,
            constants={key: dataclasses.replace(each, id=ids[each.id]) for key, each in module.constants.items()},
            features=features_of(self._declarations, bindings),
        )

    def _constant_names(self) -> dict[str, str]:
        """Each name that a constant answers to, and its own."""
        by_id = {constant.id: name for name, constant in self.as_declared.constants.items()}
        names = {f"constant_{spec_id}": name for spec_id, name in by_id.items()}
        for constants in self._declarations.local_size_ids:
            for axis, constant in zip("xyz", constants, strict=True):
                if (spec_id := self._declarations.spec_id(constant)) is not None:
                    names[f"local_size_{axis}"] = by_id[spec_id]
        return names | {name: name for name in by_id.values()}


def interfaces(name: str, code: bytes) -> list[Module]:
    """That of each compute entry point. A module with only one need not be able to run."""
    with reading(name):
        integrity.check_whole(code)
        declarations = Declarations(code)
        entries = _compute_entry_points(name, declarations)
        if len(declarations.entry_points) == 1:
            return [module_of(name, code, declarations)]
    return [UserModule(f"{name}:{entry.name}", code, entry.name).as_declared for entry in entries]


def _compute_entry_points(shader: str, declarations: Declarations) -> list[EntryPoint]:
    compute = [entry for entry in declarations.entry_points if entry.model == _COMPUTE]
    if not compute:
        stages = " and ".join(_STAGES.get(entry.model, "graphics") for entry in declarations.entry_points)
        raise UnsupportedError(f"{shader} has no compute entry point; it is for the {stages or 'linking'} stage")
    return compute


def _choose_entry_point(shader: str, declarations: Declarations, wanted: str | None) -> EntryPoint:
    """The compute entry point called `wanted`; by default the only one, or else main."""
    compute = _compute_entry_points(shader, declarations)
    for entry in compute:
        if entry.name == wanted or (wanted is None and (len(compute) == 1 or entry.name == "main")):
            return entry
    names = ", ".join(entry.name for entry in compute)
    raise InvalidArgumentError(f"{shader} has no entry point {wanted or 'main'}; choose one of {names}")


def _vulkan_version(shader: str, code: bytes, declarations: Declarations) -> tuple[tuple[int, int], str]:
    """The oldest Vulkan that takes the module, and why. Raises if none does, as vkattn opens a device."""
    version = header_of(code).version
    spirv = "SPIR-V {}.{}".format(*version)
    if version not in _VULKAN_FOR_SPIRV:
        raise UnsupportedError(f"{shader} is {spirv}; compile it to 1.6 or older")
    unknown = sorted(declarations.extensions - _EXTENSIONS.keys()) + unknown_capabilities(declarations)
    if declarations.initializes_shared_memory:
        unknown.append("initializers of shared memory")
    if unknown:
        raise UnsupportedError(f"{shader} needs {', '.join(unknown)}, which vkattn does not enable on any device")
    needs = [(_VULKAN_FOR_SPIRV[version], spirv), *((_EXTENSIONS[name], name) for name in declarations.extensions)]
    if declarations.has_local_size_id:
        needs.append(((1, 3), "LocalSizeId"))
    return max(needs, key=lambda need: need[0])
