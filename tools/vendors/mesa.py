"""Mesa's Vulkan drivers for AMD, Intel, Qualcomm and Apple, on its fake kernel drivers (drm-shim).

They report a GPU's true features and limits, and compile for it, but execute nothing.
"""

import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.harness import debian
from tools.harness.shell import CACHE, SetupError, ensure, run

_SUITE = "trixie-backports"
_PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

# Debian does not ship Intel's shim, so it is built from these parts of Mesa's source.
_SOURCE_FOLDERS = "include src/c11 src/compiler src/drm-shim src/intel/common src/intel/dev src/intel/tools src/util"
_SHIM_SOURCES = {
    "src/c11/impl": "threads_posix",
    "src/drm-shim": "device drm_shim",
    "src/intel/dev": "i915/intel_device_info intel_debug intel_device_info intel_wa",
    "src/intel/tools": "intel_noop_drm_shim",
    "src/util": "anon_file futex hash_table log os_file os_misc ralloc set simple_mtx "
    "u_call_once u_debug u_process vma",
}
_GLIBC_HAS = "ENDIAN_H LINUX_FUTEX_H MEMFD_CREATE PROGRAM_INVOCATION_NAME PTHREAD SECURE_GETENV STRUCT_TIMESPEC SYSCONF"


class Driver(NamedTuple):
    icd: str
    shim: str
    gpu_variable: str | None  # tells the shim which GPU to be


RADV = Driver("radeon", "amdgpu", "AMDGPU_GPU_ID")
ANV = Driver("intel", "intel", "INTEL_STUB_GPU_DEVICE_ID")
TURNIP = Driver("freedreno", "freedreno", "FD_GPU_ID")
HONEYKRISP = Driver("asahi", "asahi", None)


def unpacked() -> Path:
    """A root folder with the drivers, the shims and all that they link to. Nothing is installed."""
    folder = CACHE / f"mesa-{_SUITE}"

    def make() -> None:
        if platform.machine() != "x86_64":
            raise SetupError("Mesa's drivers are unpacked for x86-64 only")
        debian.install("gcc", "libc6-dev", "libdrm2", "xz-utils")
        shutil.rmtree(folder / "usr", ignore_errors=True)
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            apt = _private_apt(scratch)
            run(*apt, "update")
            run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", f"-t{_SUITE}", *_PACKAGES)
            run(*apt, "download", "python3-mako", "python3-markupsafe", cwd=scratch / "archives")
            for package in scratch.glob("archives/*.deb"):
                run("dpkg-deb", "--extract", package, folder)
            run(*apt, "source", "--download-only", "--tar-only", f"mesa/{_SUITE}", cwd=scratch)
            _build_intel_shim(scratch, folder)

    return ensure(folder, " ".join(_PACKAGES), f"Mesa from Debian's {_SUITE}, which takes a few minutes,", make)


def launcher(root: Path, driver: Driver, gpu: str) -> tuple[list[str], dict[str, str]]:
    """What goes before a program's command line, and into its environment, for it to find that GPU.

    The drivers may need a newer C library than the system's, so the program starts under their own loader.
    """
    libraries = root / _LIBRARIES
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    command += ["--preload", libraries / f"lib{driver.shim}_noop_drm_shim.so"]
    variables = {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{driver.icd}_icd.json"),
        "VK_LOADER_LAYERS_DISABLE": "~implicit~",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    return list(map(str, command)), variables | ({driver.gpu_variable: gpu} if driver.gpu_variable else {})


def _private_apt(scratch: Path) -> list[str]:
    """apt-get for that suite of the system's own mirror, which takes no package to be installed."""
    query = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Component: main"]
    mirror = next((uri for uri in run("apt-get", *query).split() if uri.rstrip("/").endswith("/debian")), None)
    if mirror is None:
        raise SetupError("apt-get has no Debian mirror among its sources")
    suites = (("deb", _SUITE.partition("-")[0]), ("deb", _SUITE), ("deb-src", _SUITE))
    lines = (f"{kind} [signed-by={_KEYRING}] {mirror} {suite} main\n" for kind, suite in suites)
    (scratch / "sources.list").write_text("".join(lines))
    (scratch / "status").touch()
    for name in ("lists/partial", "archives/partial", "no-parts"):
        (scratch / name).mkdir(parents=True)
    options = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": scratch / "no-parts",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
        "Debug::NoLocking": "true",
    }
    return ["apt-get", *(f"-o{name}={value}" for name, value in options.items())]


def _build_intel_shim(source: Path, root: Path) -> None:
    wanted = (f"*/{folder}" for folder in _SOURCE_FOLDERS.split())
    tarball = next(source.glob("mesa_*.orig.tar.xz"))
    run("tar", "xf", tarball, "--strip-components=1", "--wildcards", "--no-wildcards-match-slash", *wanted, cwd=source)

    dev, mako = source / "src/intel/dev", {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}
    run(sys.executable, "intel_device_info_gen_h.py", "intel_device_info_gen.h", cwd=dev, env=mako)
    run(sys.executable, "gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c", cwd=dev, env=mako)
    # A GPU is named by its id here, so the shim need not read one from JSON.
    (dev / "intel_device_info_serialize.h").write_text("#define intel_device_info_from_json(path, info) 0\n")

    flags = ["-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"]
    flags += ["-DNDEBUG", "-D_GNU_SOURCE", *(f"-DHAVE_{name}" for name in _GLIBC_HAS.split())]
    flags += [f"-I{folder}" for folder in ("include", "src", "src/intel", dev, root / "usr/include/libdrm")]
    flags += [f"-idirafter{root / 'usr/include'}", "-Wl,--gc-sections,--no-undefined"]
    files = [os.path.join(folder, f"{name}.c") for folder, names in _SHIM_SOURCES.items() for name in names.split()]
    shim = root / _LIBRARIES / "libintel_noop_drm_shim.so"
    run("gcc", *flags, *files, "-l:libdrm.so.2", "-o", shim, cwd=source)
