"""`vkattn devices`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from vkattn.device_info import DeviceInfo, devices


def list_devices(as_json: Annotated[bool, Option("--json", help="Print every field and limit.")] = False) -> None:
    """List the Vulkan devices, and the kernels that each can run."""
    if as_json:
        print(json.dumps([dataclasses.asdict(info) for info in devices()], indent=2))
    else:
        print("\n\n".join(map(_describe, devices())))


def _describe(info: DeviceInfo) -> str:
    limits = info.limits
    rows = {
        "type": info.type,
        "driver": f"{info.driver}, Vulkan {info.api_version[0]}.{info.api_version[1]}",
        "memory": f"{limits.memory_bytes >> 20:,} MiB; {limits.buffer_range >> 20:,} MiB per binding",
        "workgroup": f"{limits.workgroup_invocations} invocations, {limits.shared_bytes >> 10} KiB shared, "
        f"subgroups of {info.subgroup_size}",
        "matrices": ", ".join(f"{shape.m}x{shape.n}x{shape.k} {shape.dtype}" for shape in info.matrix_shapes),
        "features": ", ".join(info.features),
        "kernels": ", ".join(info.kernels),
    }
    return "\n".join([f"{info.index}: {info.name}", *(f"   {key:<10} {text or 'none'}" for key, text in rows.items())])
