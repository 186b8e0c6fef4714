"""Reads a compiled shader's interface out of its SPIR-V."""

from collections.abc import Iterator, Mapping

from vkattn.compiler.declarations import Declarations, Variable
from vkattn.compiler.module import Binding, BindingKind, Module, PushConstant, Scalar, SpecConstant
from vkattn.compiler.sizes import Sizes
from vkattn.compiler.spirv import Decoration, Op, Storage, damaged

_DIM_BUFFER = 5
_WITHOUT_SAMPLER = 2
_MOST_PUSH_BYTES = 1 << 16  # far above any device's limit

# Core capabilities, and those that a kind of binding already stands for.
_IMPLIED_CAPABILITIES = frozenset({0, 1, 43, 44, 46, 47, 49, 50, 56})
_CAPABILITY_FEATURES = {
    9: "fp16_arithmetic",
    10: "fp64_arithmetic",
    11: "int64_arithmetic",
    22: "int16_arithmetic",
    39: "int8_arithmetic",
    61: "subgroup_basic",
    62: "subgroup_vote",
    63: "subgroup_arithmetic",
    64: "subgroup_ballot",
    65: "subgroup_shuffle",
    66: "subgroup_shuffle_relative",
    67: "subgroup_clustered",
    68: "subgroup_quad",
    4433: "fp16_storage",
    4448: "int8_storage",
    5116: "bf16_matrix",
    5118: "bf16_matrix",
    5345: "cooperative_matrix",  # the Vulkan memory model, which is enabled with it
    6022: "cooperative_matrix",
}
# For messages: some that shaders ask for, and that have no feature.
_CAPABILITY_NAMES = {
    12: "Int64Atomics",
    55: "StorageImageReadWithoutFormat",
    4434: "UniformAndStorageBuffer16BitAccess",
    4435: "StoragePushConstant16",
    4441: "VariablePointersStorageBuffer",
    4442: "VariablePointers",
    4449: "UniformAndStorageBuffer8BitAccess",
    4450: "StoragePushConstant8",
    5302: "RuntimeDescriptorArray",
    5346: "VulkanMemoryModelDeviceScope",
    5347: "PhysicalStorageBufferAddresses",
    6019: "DotProduct",
    6033: "AtomicFloat32AddEXT",
}
_BINDING_FEATURES = {
    "sampled_image": "sampled_images",
    "storage_image": "storage_images",
    "uniform_texel_buffer": "texel_buffers",
    "storage_texel_buffer": "texel_buffers",
}


def reflect(name: str, code: bytes) -> Module:
    return module_of(name, code, Declarations(code))


def module_of(name: str, code: bytes, declarations: Declarations) -> Module:
    bindings = _bindings(declarations)
    constants = spec_constants(declarations)
    return Module(
        name=name,
        code=code,
        bindings=bindings,
        constants=constants,
        push_constants=_push_constants(declarations),
        features=features_of(declarations, bindings),
        workgroup_size=lambda values: sizes_of(declarations, constants, values).workgroup(),
        shared_bytes=lambda values: sizes_of(declarations, constants, values).shared_bytes(),
    )


def sizes_of(declarations: Declarations, constants: Mapping[str, SpecConstant], values: Mapping[str, Scalar]) -> Sizes:
    return Sizes(declarations, {constant.id: values.get(key, constant.default) for key, constant in constants.items()})


def spec_constants(declarations: Declarations) -> dict[str, SpecConstant]:
    """One per id, in order. Where a workgroup size shares its id with a declared constant, that one's name wins."""
    axes = {
        constant: f"local_size_{axis}"
        for ids in declarations.local_size_ids
        for axis, constant in zip("xyz", ids, strict=True)
    }
    by_id: dict[int, SpecConstant] = {}
    for constant in sorted(declarations.constants, key=lambda id_: (id_ in declarations.names, id_ in axes)):
        spec_id = declarations.spec_id(constant)
        if spec_id is not None:
            name = declarations.names.get(constant) or axes.get(constant, f"constant_{spec_id}")
            if any(other.name == name and other.id != spec_id for other in by_id.values()):
                name = f"constant_{spec_id}"
            kind = declarations.number(declarations.constants[constant].operands[0]).name
            by_id[spec_id] = SpecConstant(name, spec_id, kind, declarations.literal(constant))
    return {constant.name: constant for _, constant in sorted(by_id.items())}


def _bindings(declarations: Declarations) -> tuple[Binding, ...]:
    slots: dict[tuple[int, int], list[Binding]] = {}
    for variable in declarations.variables:
        if (variable.id, Decoration.BINDING) in declarations.decorations:
            view = view_of(declarations, variable)
            slots.setdefault((view.set, view.index), []).append(view)
    return tuple(
        Binding(
            min((view.name for view in views), key=len),
            index,
            views[0].kind,
            any(view.written for view in views),
            descriptor_set,
        )
        for (descriptor_set, index), views in sorted(slots.items())
    )


def numbered_name(descriptor_set: int, index: int) -> str:
    """What a binding is called in SPIR-V that has no names."""
    return f"set_{descriptor_set}_binding_{index}" if descriptor_set else f"binding_{index}"


def view_of(declarations: Declarations, variable: Variable) -> Binding:
    """A binding as one variable declares it."""
    type_id = variable.type
    while declarations.types[type_id].op in (Op.TYPE_ARRAY, Op.TYPE_RUNTIME_ARRAY, Op.TYPE_SAMPLED_IMAGE):
        type_id = declarations.types[type_id].operands[0]
    op, operands = declarations.types[type_id]
    name = declarations.names.get(variable.id, "")
    written = (variable.id, Decoration.NON_WRITABLE) not in declarations.decorations
    kind: BindingKind
    if op == Op.TYPE_STRUCT:
        name = name or declarations.member_names.get((type_id, len(operands) - 1), "")
        members = [(type_id, member, Decoration.NON_WRITABLE) for member in range(len(operands))]
        written &= any(member not in declarations.member_decorations for member in members)
        uniform = variable.storage == Storage.UNIFORM
        kind = (
            "uniform_buffer"
            if uniform and (type_id, Decoration.BUFFER_BLOCK) not in declarations.decorations
            else "buffer"
        )
    elif op != Op.TYPE_IMAGE:
        kind = "sampler"
    elif operands[5] == _WITHOUT_SAMPLER:
        kind = "storage_texel_buffer" if operands[1] == _DIM_BUFFER else "storage_image"
    else:
        kind = "uniform_texel_buffer" if operands[1] == _DIM_BUFFER else "sampled_image"
    index = declarations.decorations[variable.id, Decoration.BINDING]
    descriptor_set = declarations.decorations.get((variable.id, Decoration.DESCRIPTOR_SET), 0)
    written &= kind in ("buffer", "storage_image", "storage_texel_buffer")
    return Binding(name or numbered_name(descriptor_set, index), index, kind, written, descriptor_set)


def _push_constants(declarations: Declarations) -> tuple[PushConstant, ...]:
    blocks = [variable.type for variable in declarations.variables if variable.storage == Storage.PUSH_CONSTANT]
    scalars = [scalar for block in blocks for scalar in _scalars(declarations, block, "", 0)]
    return tuple(sorted(scalars, key=lambda scalar: scalar.offset))


def _scalars(
    declarations: Declarations, type_id: int, name: str, offset: int, matrix: tuple[int, int] = (0, 0)
) -> Iterator[PushConstant]:
    """A value's scalars, named as GLSL reaches them: `size[1]`, `tile.rows`.

    `matrix` has the bytes from one column of a matrix to the next, and from one row to the next; 0 is one scalar.
    """
    op, operands = declarations.types[type_id]
    if offset > _MOST_PUSH_BYTES:
        raise damaged("its push constants have no end")
    if op == Op.TYPE_STRUCT:
        for member, member_type in enumerate(operands):
            member_name = declarations.member_names.get((type_id, member)) or f"member_{member}"
            stride = declarations.member_decorations.get((type_id, member, Decoration.MATRIX_STRIDE), 0)
            yield from _scalars(
                declarations,
                member_type,
                f"{name}.{member_name}".lstrip("."),
                offset + declarations.member_decorations[type_id, member, Decoration.OFFSET],
                (0, stride)
                if (type_id, member, Decoration.ROW_MAJOR) in declarations.member_decorations
                else (stride, 0),
            )
    elif op in (Op.TYPE_ARRAY, Op.TYPE_MATRIX, Op.TYPE_VECTOR):
        if op == Op.TYPE_ARRAY:
            count = Sizes(declarations, {}).value(operands[1])
            stride = declarations.decorations[type_id, Decoration.ARRAY_STRIDE] or 1
        else:
            count, stride = operands[1], matrix[op == Op.TYPE_VECTOR] or declarations.number(operands[0]).bits // 8
        for index in range(count):
            yield from _scalars(declarations, operands[0], f"{name}[{index}]", offset + index * stride, matrix)
    else:
        yield PushConstant(name, offset, declarations.number(type_id).name)


def unknown_capabilities(declarations: Declarations) -> list[str]:
    unknown = sorted(declarations.capabilities - _IMPLIED_CAPABILITIES - _CAPABILITY_FEATURES.keys())
    return [f"the SPIR-V capability {_CAPABILITY_NAMES.get(capability, capability)}" for capability in unknown]


def features_of(declarations: Declarations, bindings: tuple[Binding, ...]) -> frozenset[str]:
    # A capability without a name becomes a feature that no device has, so it can never be used by accident.
    needed = declarations.capabilities - _IMPLIED_CAPABILITIES
    features = {_CAPABILITY_FEATURES.get(capability, f"spirv_capability_{capability}") for capability in needed}
    return frozenset(features | {_BINDING_FEATURES[b.kind] for b in bindings if b.kind in _BINDING_FEATURES})
