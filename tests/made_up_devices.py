"""The `Capabilities` of devices that the tests cannot run on, for the planners.

`PROFILES` are what Mesa's drivers report for the GPUs of `make vendors`. The others are what no profile gives.
"""

import dataclasses
import json
from pathlib import Path

from vkattn.core.matrices import FragmentLayout, FragmentLayouts
from vkattn.runtime import vendors
from vkattn.runtime.capabilities import FEATURES, Capabilities, Limits, MatrixShape

UNKNOWN_LAYOUTS = FragmentLayouts(None, None, None)
_LAYOUTS = {}  # by the device's name


def _with_tuples(fields):
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _profile(path):
    fields = json.loads(path.read_text(), object_hook=_with_tuples)
    if layouts := fields.pop("fragment_layouts"):
        _LAYOUTS[fields["name"]] = FragmentLayouts(*(bits and FragmentLayout(**bits) for bits in layouts.values()))
    fields["features"], fields["limits"] = frozenset(fields["features"]), Limits(**fields["limits"])
    fields["matrix_shapes"] = tuple(MatrixShape(**shape) for shape in fields["matrix_shapes"])
    return Capabilities(**fields)


PROFILES = {path.stem: _profile(path) for path in sorted(Path(__file__).with_name("data").glob("gpus/*.json"))}

# Vulkan's minimums, but for the 8 storage buffers that vkattn needs, and for memory.
_LEAST_LIMITS = Limits(
    workgroup_count=(65535, 65535, 65535),
    workgroup_size=(128, 128, 64),
    workgroup_invocations=128,
    shared_bytes=16384,
    storage_buffers=8,
    buffer_range=2**27,
    buffer_alignment=256,
    allocation_bytes=2**31,
    memory_bytes=2**33,
    image_size_2d=4096,
    image_size_3d=256,
    texel_buffer_elements=65536,
    loop_iterations=2**31,
    submission_work=10**11,
)
_USUAL_LIMITS = dict(workgroup_size=(1024, 1024, 64), workgroup_invocations=1024, shared_bytes=32768)
_USUAL_LIMITS |= dict(buffer_alignment=64, image_size_2d=16384, image_size_3d=2048, texel_buffer_elements=2**27)


def _device(name, type, vendor_id, subgroups, units, shapes=(), **limits):
    return Capabilities(
        name=name,
        type=type,
        vendor_id=vendor_id,
        device_id=0,
        driver="made up",
        api_version=(1, 3),
        features=FEATURES if shapes else frozenset({"subgroup_basic"}),
        subgroup_size=subgroups[1],
        subgroup_size_range=subgroups,
        matrix_shapes=tuple(MatrixShape(*shape) for shape in shapes),
        compute_units=units,
        limits=dataclasses.replace(_LEAST_LIMITS, **(_USUAL_LIMITS if shapes else {}) | limits),
    )


_BOTH_16 = ((16, 16, 16, "float16"), (16, 16, 16, "bfloat16"))
H100 = _device("H100", "discrete", vendors.NVIDIA, (32, 32), 132, _BOTH_16, shared_bytes=49152, buffer_range=2**32 - 1)
_NVIDIA_ROWS = FragmentLayout(lane_bits=(1, 2, 4, 5, 6), element_bits=(0, 3, 7))
_LAYOUTS[H100.name] = FragmentLayouts(_NVIDIA_ROWS, FragmentLayout((5, 6, 0, 1, 2), (4, 7, 3)), _NVIDIA_ROWS)

DEVICES = (
    H100,
    *PROFILES.values(),
    _device("Mali with the least limits", "integrated", vendors.ARM, (16, 16), 10),
    _device("Adreno with matrices", "integrated", vendors.QUALCOMM, (64, 128), 12, [(64, 64, 16, "float16")]),
    _device("lavapipe", "software", vendors.MESA, (8, 8), 2, [(8, 8, 8, "float16")], loop_iterations=65535),
)


def layouts_of(capabilities):
    return _LAYOUTS.get(capabilities.name, UNKNOWN_LAYOUTS)
