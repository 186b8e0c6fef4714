"""Keeps a group's folder of SPIR-V, and its manifest, in step with the sources."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vkattn.compiler.build import build, write_whole
from vkattn.compiler.sources import read_sources
from vkattn.compiler.toolchain import Toolchain
from vkattn.compiler.variant import Variant


@dataclass(frozen=True)
class Bundle:
    variants: Sequence[Variant]
    shader_dir: Path
    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.spv"

    def stale(self, variants: Sequence[Variant]) -> list[Variant]:
        """Those whose SPIR-V is missing, altered, or built from other sources. It needs no compiler."""
        manifest = self._manifest()
        return [variant for variant in variants if not self._is_fresh(variant, manifest.get(variant.name, {}))]

    def orphans(self) -> list[str]:
        """What the folder or the manifest holds, and the table of variants does not."""
        held = {path.stem for path in self.folder.glob("*.spv")} | self._manifest().keys()
        return sorted(held - {variant.name for variant in self.variants})

    def remove(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)
        self._save({key: entry for key, entry in self._manifest().items() if key != name})

    def rebuild(self, variants: Sequence[Variant], toolchain: Toolchain) -> Iterator[Variant]:
        """Compile and store each in turn, up to the first that fails."""

        def compiled(variant: Variant) -> tuple[str, bytes]:
            # Hashed first, so that a file edited during the build still counts as stale.
            return self._inputs_hash(variant), build(toolchain, variant, self.shader_dir)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant, (inputs, code) in zip(variants, pool.map(compiled, variants), strict=True):
                write_whole(self.path(variant.name), code)
                entry = {"compiler": toolchain.version, "inputs": inputs, "spirv": _hash(code)}
                self._save(self._manifest() | {variant.name: entry})
                yield variant

    def _is_fresh(self, variant: Variant, entry: dict[str, str]) -> bool:
        path = self.path(variant.name)
        intact = path.is_file() and entry.get("spirv") == _hash(path.read_bytes())
        return intact and entry.get("inputs") == self._inputs_hash(variant)

    def _inputs_hash(self, variant: Variant) -> str:
        texts = read_sources(self.shader_dir / variant.source, [self.shader_dir / "include"])
        files = {Path(os.path.relpath(path, self.shader_dir)).as_posix(): _hash(text) for path, text in texts.items()}
        inputs = [variant.source, files, dict(variant.defines), variant.target, variant.optimize, *variant.outlined]
        inputs += [*variant.baked.items(), *variant.hidden_extensions]
        return _hash(json.dumps(inputs, sort_keys=True).encode())

    def _manifest(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "manifest.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}  # everything is stale

    def _save(self, manifest: dict[str, Any]) -> None:
        write_whole(self.folder / "manifest.json", json.dumps(manifest, indent=1, sort_keys=True).encode() + b"\n")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
