"""Runs the GLSL compiler, the optimizer and the validator."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vkattn.compiler.sources import read_sources
from vkattn.errors import ShaderCompileError

_COMPILERS = ("glslc", "glslangValidator")
_INSTALL = "install a current one with `conda install -c conda-forge shaderc spirv-tools`, or from the Vulkan SDK"
# What a compiler says of a GLSL extension, a target or an option that is newer than itself.
_TOO_OLD = re.compile(r"extension not supported|invalid value 'vulkan|--target-env expected|unknown argument")


@dataclass(frozen=True)
class Toolchain:
    compiler: Path
    optimizer: Path
    validator: Path

    @classmethod
    def find(cls) -> "Toolchain":
        """The tools on PATH. Those beside the compiler are preferred, since they are as new as it is."""
        compiler = next(filter(None, map(shutil.which, _COMPILERS)), None)
        if compiler is None:
            raise ShaderCompileError(f"no shader compiler ({' or '.join(_COMPILERS)}) is on PATH; {_INSTALL}")

        def companion(name: str) -> Path:
            found = shutil.which(name, path=os.path.dirname(compiler)) or shutil.which(name)
            if found is None:
                raise ShaderCompileError(f"{name}, part of spirv-tools, is not on PATH; {_INSTALL}")
            return Path(found).absolute()

        return cls(Path(compiler).absolute(), companion("spirv-opt"), companion("spirv-val"))

    @functools.cached_property
    def version(self) -> str:
        first_line = _run(self.compiler, "--version").decode(errors="replace").partition("\n")[0]
        return " ".join(first_line.split()[:3])

    def compile(
        self, source: Path, defines: Mapping[str, str | int], include_dirs: Sequence[Path], target: str
    ) -> bytes:
        """Unoptimized SPIR-V, which still has its names."""
        texts = read_sources(source, include_dirs)
        # The compilers stumble over byte-order marks, so they get cleaned copies, in a mirror of the folders.
        with tempfile.TemporaryDirectory(prefix="vkattn-") as scratch:
            mirror = functools.partial(_mirrored, Path(scratch))
            for path, text in texts.items():
                mirror(path).parent.mkdir(parents=True, exist_ok=True)
                mirror(path).write_bytes(text)
            output = Path(scratch, "output.spv")
            arguments = [*self._options(target), *(f"-D{name}={value}" for name, value in defines.items())]
            arguments += [f"-I{mirror(folder)}" for folder in include_dirs]
            try:
                _run(self.compiler, *arguments, "-o", str(output), str(mirror(source)))
                return output.read_bytes()
            except ShaderCompileError as error:
                message = str(error).replace(
                    str(mirror(Path(source.absolute().anchor))) + os.sep, source.absolute().anchor
                )
                if _TOO_OLD.search(message):
                    message += f"\n{self.compiler.name} ({self.version}) may be too old for this shader; {_INSTALL}"
                raise ShaderCompileError(message) from None

    def _options(self, target: str) -> list[str]:
        if self.compiler.stem.lower() == "glslc":
            return ["-fshader-stage=compute", f"--target-env={target}"]
        includes = "-P#extension GL_GOOGLE_include_directive : enable"  # which glslc turns on by itself
        return ["-V", "--quiet", "-S", "comp", "--target-env", target, includes]

    def optimize(self, code: bytes, target: str) -> bytes:
        """The passes of `glslc -O`. Unused bindings and constants stay, so that variants share one interface."""
        passes = ["--preserve-bindings", "--preserve-spec-constants", "-O", "--compact-ids"]
        return _run(self.optimizer, f"--target-env={target}", *passes, "-", "-o", "-", stdin=code)

    def validate(self, code: bytes, target: str) -> None:
        _run(self.validator, "--target-env", target, "-", stdin=code)


def _mirrored(scratch: Path, path: Path) -> Path:
    return scratch.joinpath("mirror", *Path(os.path.abspath(path)).parts[1:])


def _run(tool: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    try:
        done = subprocess.run([tool, *arguments], input=stdin, capture_output=True, check=False)
    except OSError as error:
        raise ShaderCompileError(f"cannot run {tool}: {error.strerror}; {_INSTALL}") from error
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise ShaderCompileError(f"{tool.name} failed:\n{said or f'exit status {done.returncode}'}")
    return done.stdout
