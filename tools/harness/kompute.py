"""Kompute's environment. It also stands for the oldest Python and NumPy that vkattn supports."""

from pathlib import Path

from tools.harness import conda, debian, environments
from tools.harness.shell import CACHE, ensure, run

_KP = "kp==0.9.0"
_BUILD_PACKAGES = ("cmake", "g++", "make", "git", "libvulkan-dev", "libfmt-dev", "pybind11-dev")
# Without these the build clones three repositories.
_BUILD_OPTIONS = {
    "KOMPUTE_OPT_INSTALL": "OFF",
    "KOMPUTE_OPT_USE_BUILT_IN_FMT": "OFF",
    "KOMPUTE_OPT_USE_BUILT_IN_PYBIND11": "OFF",
    "KOMPUTE_OPT_USE_BUILT_IN_VULKAN_HEADER": "OFF",
    "KOMPUTE_OPT_DISABLE_VULKAN_VERSION_CHECK": "ON",
}


def environment() -> Path:
    prefix = conda.prefix("python", "python=3.10")
    folder = environments.shared(CACHE / f"kompute-{prefix.name}", "kompute.txt", environments.python_in(prefix))
    wheels = CACHE / f"kp-{prefix.name}"

    def build() -> None:
        debian.install(*_BUILD_PACKAGES)
        # kp does not tell CMake which Python it is for, so no other may come first on PATH.
        variables = _BUILD_OPTIONS | {"PATH": f"{folder / 'bin'}:/usr/bin:/bin"}
        options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", str(wheels)]
        run(environments.python_in(folder), "-m", "pip", "wheel", *options, _KP, env=variables)

    ensure(wheels, _KP, f"a build of {_KP}, which takes a few minutes,", build)
    environments.pip(folder, "install", "--no-index", "--no-deps", "--find-links", wheels, _KP)
    return folder
