"""A user's own compute shader."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vkattn.compiler.library import SHADER_DIR
from vkattn.compiler.module import Scalar
from vkattn.compiler.sources import read_sources, read_spirv
from vkattn.compiler.spirv import reading
from vkattn.compiler.toolchain import validate_if_possible
from vkattn.compiler.user_module import UserModule
from vkattn.compiler.variant import PATHS, PRECISIONS
from vkattn.core import shader_cache
from vkattn.core.arguments import flag, one_of
from vkattn.core.arrays import DeviceLike, common_device
from vkattn.core.images import Image
from vkattn.core.launch import prepare, specialize
from vkattn.core.shader_bindings import Bindings, checked_bindings
from vkattn.core.shader_values import by_name, checked_constants, checked_groups, checked_push, plain, push_members
from vkattn.core.tensor import Tensor
from vkattn.errors import InvalidArgumentError, ShaderCompileError, UnsupportedError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Kernel

PathLike = str | os.PathLike[str]

_TARGETS = ("vulkan1.1", "vulkan1.2", "vulkan1.3")
_OTHER_STAGES = (".vert", ".frag", ".geom", ".tesc", ".tese", ".mesh", ".task", ".rgen")
_STRING = Path(os.path.abspath("/vkattn-source/shader.comp"))  # where a string is taken to lie: beside nothing
_WORK_PER_INVOCATION = 1000  # a guess; it only decides how many dispatches share a submission


class Shader:
    """A compute shader, from `from_glsl` or `from_file`. It belongs to no device; call it to run it."""

    def __init__(self, user: UserModule, without_samplers: UserModule | None = None) -> None:
        if not isinstance(user, UserModule):
            raise InvalidArgumentError("a Shader is made by Shader.from_glsl(source) or Shader.from_file(path)")
        self._user_module, self._without_samplers = user, without_samplers or user
        self.name = user.module.name
        self.bindings = tuple(slot.name for slot in user.slots)
        self.constants = {name: constant.default for name, constant in user.module.constants.items()}
        self.push_constants = push_members(user.module)

    @classmethod
    def from_glsl(
        cls,
        source: str,
        *,
        defines: Mapping[str, str | Scalar] | None = None,
        include_dirs: Iterable[PathLike] = (),
        images: bool = False,
        precision: str = "fp32",
        target_env: str = "vulkan1.1",
        name: str = "shader",
    ) -> Shader:
        """Compile GLSL, with the tools of `vkattn compile`. The SPIR-V is cached on disk.

        Includes are looked for in `include_dirs`, then among vkattn's own. `images` and `precision` define the macros
        that access.glsl and precision.glsl read. `name` is what errors and profiles call the shader.
        """
        if not isinstance(source, str | bytes):
            raise InvalidArgumentError(f"source is {type(source).__name__}; pass GLSL, or use Shader.from_file")
        text = source.encode(errors="replace") if isinstance(source, str) else source
        try:
            return cls._compiled(name, _STRING, text, defines, include_dirs, images, precision, target_env)
        except ShaderCompileError as error:
            raise ShaderCompileError(str(error).replace(str(_STRING), name)) from None

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        defines: Mapping[str, str | Scalar] | None = None,
        include_dirs: Iterable[PathLike] = (),
        images: bool = False,
        precision: str = "fp32",
        target_env: str = "vulkan1.1",
        name: str | None = None,
        entry_point: str | None = None,
    ) -> Shader:
        """As `from_glsl` for a source file, which may also include its neighbours; or load SPIR-V, with no compiler.

        `name` is by default the file's. `entry_point` chooses among several in SPIR-V.
        """
        file = _path("path", path)
        name = file.stem if name is None else name
        code = read_spirv(file)
        if code is None:
            if file.suffix in _OTHER_STAGES:
                raise UnsupportedError(f"{file} is named as a {file.suffix} shader; only compute shaders run")
            one_of("entry_point", entry_point, (None, "main"))
            return cls._compiled(name, file, None, defines, include_dirs, images, precision, target_env)
        if defines or include_dirs or images or precision != "fp32" or target_env != "vulkan1.1":
            raise InvalidArgumentError(f"{file} is compiled already; of the options it takes name and entry_point")
        if not isinstance(entry_point, str | None):
            raise InvalidArgumentError(f"entry_point is {entry_point!r}; pass a name")
        user = _user_module(_checked_name(name), code, entry_point)
        with reading(name):
            validate_if_possible(code, "vulkan{}.{}".format(*user.vulkan_version))
        return cls(user)

    @classmethod
    def _compiled(
        cls,
        name: str,
        file: Path,
        text: bytes | None,
        defines: object,
        include_dirs: Iterable[PathLike],
        images: bool,
        precision: str,
        target_env: str,
    ) -> Shader:
        name, target = _checked_name(name), one_of("target_env", target_env, _TARGETS)
        macros = dict.fromkeys(PRECISIONS[one_of("precision", precision, PRECISIONS)], "1") | _macros(defines)
        folders = [*_folders(include_dirs), SHADER_DIR / "include"]
        sources = read_sources(file, folders, text)
        codes = [
            shader_cache.compiled(sources, dict.fromkeys(PATHS[path], "1") | macros, folders, target)
            for path in (("image", "storage_image") if flag("images", images) else ("buffer",))
        ]
        return cls(*(_user_module(name, code, None) for code in codes))

    def __call__(
        self,
        groups: int | Sequence[int],
        bindings: Mapping[str, Tensor | Image | None] | None = None,
        constants: Mapping[str, Scalar] | None = None,
        push: Mapping[str, Any] | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> None:
        """Run `groups` workgroups, along one to three axes, without waiting.

        The shader sees each tensor's elements in C order from index 0, whatever its strides. A constant that is left
        out has its default; every push constant, and every binding that the shader uses, must be given.
        """
        grid = checked_groups(groups)
        given = by_name("bindings", bindings)
        device = _device_of(device, given)
        user = self._user_module if "sampled_images" in device.capabilities.features else self._without_samplers
        bound = checked_bindings(user, given)
        fixed, values = checked_constants(user, constants), checked_push(user.module, push)
        kernel = specialize(user.module, fixed)
        least_bytes, invocations = _sizes(user, kernel)
        with device.operation():
            _check_device(device, user)
            placed = Bindings(user, bound, least_bytes)
            # Kompute binds whole allocations, and no descriptor can be empty.
            if user.lengths and (device.backend == "kompute" or 0 in placed.nbytes.values()):
                for constant, slot, block in user.lengths:
                    fixed[constant] = (placed.nbytes[slot.name] - block.array_offset) // block.array_stride
                kernel = specialize(user.with_constant_lengths, fixed)
            work = math.prod(grid) * invocations * _WORK_PER_INVOCATION
            dispatch = prepare(device, kernel, grid, placed.resources, values, loops=0, work=work)
            if 0 not in grid:
                placed.copy_in()
                device.dispatch(dispatch)
                placed.copy_back()

    def __repr__(self) -> str:
        constants = tuple(self.constants)
        return f"Shader({self.name!r}, bindings={self.bindings}, constants={constants}, push={self.push_constants})"


# Equal shaders share a module, and so their pipelines.
_user_module = functools.lru_cache(maxsize=64)(UserModule)


@functools.lru_cache(maxsize=256)
def _sizes(user: UserModule, kernel: Kernel) -> tuple[Mapping[str, int], int]:
    """The least bytes of each buffer, and the invocations of a workgroup."""
    return user.least_bytes(kernel.constants), math.prod(kernel.module.workgroup_size(kernel.constants))


def _device_of(device: DeviceLike | None, given: Mapping[str, object]) -> Device:
    images = {name: value for name, value in given.items() if isinstance(value, Image)}
    if device is None:
        device = next((image.device for image in images.values()), None)
    chosen = common_device(device, given)
    for name, image in images.items():
        if image.device is not chosen:
            raise InvalidArgumentError(f"{name} is on another Device than the call; make it from a Tensor there")
    return chosen


def _check_device(device: Device, user: UserModule) -> None:
    module, have = user.module, device.capabilities.api_version
    if user.vulkan_version > have:
        owner = "the Kompute back end" if device.backend == "kompute" else device.name
        raise UnsupportedError(
            "{} has {}, which needs Vulkan {}.{}; {} has {}.{}. Compile it for vulkan{}.{}".format(
                module.name, user.version_reason, *user.vulkan_version, owner, *have, *have
            )
        )
    device.require(module.features, module.name)
    if device.backend == "kompute" and "texel_buffers" in module.features:
        raise UnsupportedError(f'{module.name} binds a texel buffer, which Kompute lacks; use backend="vulkan"')


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"name is {name!r}; pass a string")
    return name


def _path(argument: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidArgumentError(f"{argument} is {type(value).__name__}; pass a path")
    return Path(os.fsdecode(value))


def _folders(include_dirs: Any) -> list[Path]:
    several = isinstance(include_dirs, Iterable) and not isinstance(include_dirs, str)
    folders = [_path("include_dirs", each) for each in (include_dirs if several else [include_dirs])]
    for folder in folders:
        if not os.path.isdir(folder):
            raise InvalidArgumentError(f"include_dirs has {folder}, which is not a folder")
    return [folder.resolve() for folder in folders]


def _macros(defines: object) -> dict[str, str]:
    macros = {}
    for name, value in by_name("defines", defines).items():
        value = plain(value)
        text = str(int(value) if isinstance(value, bool) else value)
        if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name):
            raise InvalidArgumentError(f"defines has {name!r}, which is not a macro's name")
        if not isinstance(value, str | int | float) or re.search(r"[\r\n\0]", text):
            raise InvalidArgumentError(f"defines gives {name} the value {value!r}; pass a number or one line of text")
        macros[name] = text
    return macros
