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

from vkattn.errors import ShaderCompileError

_COMPILERS = ("glslc", "glslangValidator")
_INSTALL = "install a current one with `conda install -c conda-forge shaderc spirv-tools`, or from the Vulkan SDK"
# What the tools say of an extension, a capability, a target or an option that is newer than they are.
_TOO_OLD = re.compile(
    r"extension not supported|invalid capability operand|invalid value.*--target-env|--target-env expected"
    r"|(invalid|unrecognized) target env|unknown (argument|flag)|unrecognized command-line option",
    re.IGNORECASE,
)
_PLACE = re.compile(r"(?:ERROR: |WARNING: )?(.+?):([1-9]\d*): ")
_LINE_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*line\b", re.MULTILINE)  # after one, numbers are not the file's own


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

    @property
    def identity(self) -> list[object]:
        """It changes whenever the compiler does."""
        file = self.compiler.resolve()
        status = file.stat()
        return [self.compiler.name, str(file), _full_version(self.compiler, status.st_size, status.st_mtime_ns)]

    def compile(
        self, sources: Mapping[Path, bytes], defines: Mapping[str, str | int], include_dirs: Sequence[Path], target: str
    ) -> bytes:
        """Unoptimized SPIR-V, which still has its names. `sources` come from `read_sources`."""
        source, texts = next(iter(sources)), dict(sources)
        if self.compiler.stem.lower() == "glslc":
            arguments = ["-fshader-stage=compute", f"--target-env={target}"]
        else:
            arguments = ["-V", "--quiet", "-S", "comp", "--target-env", target]
            texts[source] = _with_includes_enabled(texts[source])
        # The compilers reject byte-order marks, so they get the cleaned texts, in a mirror of the folders.
        with tempfile.TemporaryDirectory(prefix="vkattn-") as scratch:
            root, output = Path(scratch, "mirror"), Path(scratch, "output.spv")
            for path, text in texts.items():
                _under(root, path).parent.mkdir(parents=True, exist_ok=True)
                _under(root, path).write_bytes(text)
            for folder in include_dirs:
                _under(root, folder).mkdir(parents=True, exist_ok=True)
                arguments.append(f"-I{_under(root, folder)}")
            arguments += [f"-D{name}={value}" for name, value in defines.items()]
            try:
                _run(self.compiler, *arguments, "-o", str(output), str(_under(root, source)))
            except ShaderCompileError as error:
                said = str(error).replace(f"{root}{os.sep}", source.anchor)
                raise ShaderCompileError(_with_lines_quoted(said, sources)) from None
            return output.read_bytes()

    def optimize(self, code: bytes, target: str, *, fold_constants: bool = False, is_valid: bool = True) -> bytes:
        """The passes of `glslc -O`. Unused bindings and constants stay, so that variants share one interface."""
        passes = ["--fold-spec-const-op-composite"] if fold_constants else []
        passes += [] if is_valid else ["--skip-validation"]
        passes += ["--preserve-bindings", "--preserve-spec-constants", "-O", "--compact-ids"]
        return _run(self.optimizer, f"--target-env={target}", *passes, "-", "-o", "-", stdin=code)

    def validate(self, code: bytes, target: str) -> None:
        _run(self.validator, "--target-env", target, "-", stdin=code)


def validate_if_possible(code: bytes, target: str) -> None:
    """Have spirv-val check the module, if one that knows its version and extensions is on PATH."""
    validator = shutil.which("spirv-val")
    if validator is not None:
        try:
            _run(Path(validator), "--target-env", target, "-", stdin=code)
        except ShaderCompileError as error:
            if not _TOO_OLD.search(str(error)):
                raise


@functools.cache
def _full_version(compiler: Path, size: int, modified: int) -> tuple[str, int, int]:
    """With those of its libraries, which may change without it."""
    return _run(compiler, "--version").decode(errors="replace"), size, modified


def _with_lines_quoted(said: str, sources: Mapping[Path, bytes]) -> str:
    """Under the first message about each line, the text of that line."""
    files = {str(path): text.split(b"\n") for path, text in sources.items() if not _LINE_DIRECTIVE.search(text)}
    lines, quoted = [], set()
    for message in said.splitlines():
        lines.append(message)
        if (place := _PLACE.match(message)) and place[1] in files and place.groups() not in quoted:
            quoted.add(place.groups())
            for text in files[place[1]][int(place[2]) - 1 :][:1]:
                lines.append(f"{place[2]:>6} | {text.decode(errors='replace').strip()}")
    return "\n".join(lines)


def _under(root: Path, path: Path) -> Path:
    return root.joinpath(*Path(os.path.abspath(path)).parts[1:])


def _with_includes_enabled(text: bytes) -> bytes:
    """glslc takes #include as it is; glslangValidator wants an extension named after #version."""
    version = re.search(rb"^[ \t]*#[ \t]*version\b.*\n", text, re.MULTILINE)
    head = text[: version.end() if version else 0]
    enable = b"#extension GL_GOOGLE_include_directive : enable\n#line %d\n" % (head.count(b"\n") + 1)
    return head + enable + text[len(head) :]


def _run(tool: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    try:
        done = subprocess.run([tool, *arguments], input=stdin, capture_output=True, check=False)
    except OSError as error:
        raise ShaderCompileError(f"cannot run {tool}: {error.strerror}; {_INSTALL}") from error
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        if _TOO_OLD.search(said):
            said += f"\n{tool} may be too old for this shader; {_INSTALL}"
        raise ShaderCompileError(f"{tool.name} failed:\n{said or f'exit status {done.returncode}'}")
    return done.stdout
