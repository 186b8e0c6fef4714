"""Imports the `vulkan` package, which by itself finds the loader only under three bare names."""

import importlib
import os
import sys
from typing import Any

_MACOS_FOLDERS = ("/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib")  # Homebrew's, the SDK's and MacPorts'


def other_loaders() -> list[str]:
    """Where else it may be. macOS searches none of these folders, and Android's library has no version in its name."""
    name = "libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
    folders = [os.path.join(root, "lib") for root in (os.environ.get("VULKAN_SDK"), sys.prefix) if root]
    if sys.platform == "darwin":
        return [os.path.join(folder, name) for folder in (*folders, *_MACOS_FOLDERS)]
    return [*(os.path.join(folder, name) for folder in folders), "libvulkan.so"]


class _Opening:
    """Stands in for the package's FFI object, whose methods cannot be replaced, while the package is imported."""

    def __init__(self, ffi: Any, path: str) -> None:
        self._ffi = ffi
        self._path = path

    def dlopen(self, name: str) -> Any:
        return self._ffi.dlopen(self._path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)


def import_vulkan() -> Any:
    """Raises `OSError` if there is no loader."""
    try:
        return importlib.import_module("vulkan")
    except OSError:
        declarations: Any = sys.modules.get("vulkan._vulkancache")  # which the failed import leaves behind
        for path in other_loaders() if declarations else ():
            ffi, declarations.ffi = declarations.ffi, _Opening(declarations.ffi, path)
            try:
                package: Any = importlib.import_module("vulkan")
            except OSError:
                continue
            finally:
                declarations.ffi = ffi
            package.ffi = package._vulkan.ffi = ffi
            return package
        raise
