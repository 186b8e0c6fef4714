"""The shader compiler, the software drivers and the validation layer, mostly as the variables that select them."""

import json
import os
import platform
from pathlib import Path

from tools.harness import conda, debian
from tools.harness.shell import CACHE, SetupError, ensure

Variables = dict[str, str]

_ICD_DIR = Path("share/vulkan/icd.d")
_LAYER = "VkLayer_khronos_validation"
_BROWSER_DIRS = ("/usr/lib/chromium", "/opt/google/chrome", "/snap/chromium/current/usr/lib/chromium-browser")


def compiler_dir() -> Path:
    """Pinned, since the committed SPIR-V comes from exactly these."""
    return conda.prefix("shaderc", "shaderc=2026.3", "glslang=16.6.0", "spirv-tools=2026.4") / "bin"


def prepended(variable: str, *folders: Path) -> Variables:
    return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}


def system_lavapipe() -> Variables:
    debian.install("mesa-vulkan-drivers", "libvulkan1")
    return _lavapipe_under(Path("/usr"))


def current_lavapipe() -> Variables:
    return _lavapipe_under(conda.prefix("lavapipe", "mesa-lavapipe=26.2"))


def swiftshader() -> Variables:
    """From Debian's Chromium. Ubuntu has no such package, but an installed browser has the same files."""
    icd = "vk_swiftshader_icd.json"
    try:
        return _driver(debian.unpack("chromium-common", "libvk_swiftshader.so", icd) / icd)
    except SetupError as error:
        for folder in _BROWSER_DIRS:
            if Path(folder, icd).is_file():
                return _driver(Path(folder, icd))
        raise SetupError(f"SwiftShader comes with Chromium or Chrome, and neither is installed; {error}") from None


def loader_and_layer() -> Variables:
    """A current loader, and the validation layer for whoever asks for it."""
    prefix = conda.prefix("validation", "vulkan-validation-layers=1.4.341", "libvulkan-loader=1.4")
    folder = CACHE / f"{prefix.name}-links"

    def make() -> None:
        # Only these go on the library path. NumPy loads libstdc++ first, and the system's is too old for the layer.
        for library in ("libvulkan.so.1", "libstdc++.so.6", "libgcc_s.so.1"):
            (folder / library).unlink(missing_ok=True)
            (folder / library).symlink_to(prefix / "lib" / library)
        manifest = json.loads((prefix / "share/vulkan/explicit_layer.d" / f"{_LAYER}.json").read_text())
        manifest["layer"]["library_path"] = str(prefix / "lib" / f"lib{_LAYER}.so")
        (folder / f"{_LAYER}.json").write_text(json.dumps(manifest))

    ensure(folder, str(prefix), "the Vulkan loader", make)
    return {"VK_LAYER_PATH": str(folder), **prepended("LD_LIBRARY_PATH", folder)}


def _lavapipe_under(prefix: Path) -> Variables:
    for name in (f"lvp_icd.{platform.machine()}.json", "lvp_icd.json"):
        if (prefix / _ICD_DIR / name).is_file():
            return _driver(prefix / _ICD_DIR / name)
    raise SetupError(f"there is no lavapipe in {prefix / _ICD_DIR}")


def _driver(icd: Path) -> Variables:
    return {"VK_DRIVER_FILES": str(icd), "VK_ICD_FILENAMES": str(icd)}  # the second is for older loaders
