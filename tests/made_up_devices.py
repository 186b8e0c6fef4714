"""Capabilities modelled on devices that the tests cannot run on, for the planners."""

import dataclasses

from vkattn.core.matrices import FragmentLayout, FragmentLayouts
from vkattn.runtime.capabilities import FEATURES, Capabilities, Limits, MatrixShape

_LIMITS = Limits(
    workgroup_count=(65535, 65535, 65535),
    workgroup_size=(1024, 1024, 64),
    workgroup_invocations=1024,
    shared_bytes=32768,
    storage_buffers=8,
    buffer_range=2**27,
    buffer_alignment=64,
    allocation_bytes=2**31,
    memory_bytes=2**33,
    image_size_2d=16384,
    image_size_3d=2048,
    texel_buffer_elements=2**27,
    loop_iterations=2**31,
    submission_work=10**11,
)
_MATRIX_FEATURES = {"cooperative_matrix", "bf16_matrix"}


def _device(name, type, subgroups, units, shapes=(), without=(), **limits):
    matrices = tuple(MatrixShape(*shape) for shape in shapes)
    lacking = set(without) | (set() if matrices else _MATRIX_FEATURES)
    return Capabilities(
        name=name,
        type=type,
        vendor_id=0,
        device_id=0,
        driver="made up",
        api_version=(1, 3),
        features=FEATURES - lacking,
        subgroup_size=subgroups[1],
        subgroup_size_range=subgroups,
        matrix_shapes=matrices,
        compute_units=units,
        limits=dataclasses.replace(_LIMITS, **limits),
    )


_BOTH_16 = ((16, 16, 16, "float16"), (16, 16, 16, "bfloat16"))
DEVICES = (
    _device("NVIDIA", "discrete", (32, 32), 128, _BOTH_16, shared_bytes=49152, buffer_range=2**32 - 1),
    _device("AMD RDNA3", "discrete", (32, 64), 96, _BOTH_16, shared_bytes=65536, buffer_range=2**32 - 1),
    _device("AMD GCN", "discrete", (64, 64), 36, without=["fp16_arithmetic"]),
    _device("Intel Arc", "discrete", (8, 32), 32, [(8, 8, 16, "float16")], shared_bytes=49152),
    _device("Intel Xe2", "integrated", (16, 32), 8, [(8, 16, 16, "float16"), (8, 16, 16, "bfloat16")]),
    _device("Adreno", "integrated", (64, 128), 4, shared_bytes=16384, texel_buffer_elements=65536),
    _device("Adreno with matrices", "integrated", (64, 128), 12, [(64, 64, 16, "float16")]),
    _device(
        "Mali", "integrated", (16, 16), 10, shared_bytes=16384, workgroup_invocations=128, workgroup_size=(128,) * 3
    ),
    _device("Apple", "integrated", (32, 32), 10, buffer_alignment=16),
    _device("lavapipe", "software", (8, 8), 2, [(8, 8, 8, "float16")], loop_iterations=65535),
)

UNKNOWN_LAYOUTS = FragmentLayouts(None, None, None)
_NVIDIA_BITS = FragmentLayout(lane_bits=(1, 2, 4, 5, 6), element_bits=(0, 3, 7))


def layouts_of(capabilities):
    return FragmentLayouts(_NVIDIA_BITS, None, _NVIDIA_BITS) if capabilities.name == "NVIDIA" else UNKNOWN_LAYOUTS
