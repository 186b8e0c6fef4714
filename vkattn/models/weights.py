"""A file's tensors: checked against what the model expects, and then uploaded, each once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import vkattn
from vkattn.dtypes import HostArray
from vkattn.errors import UnsupportedError
from vkattn.models.gguf_file import GGUFFile, StoredTensor
from vkattn.ops.linear.formats import BLOCK_FORMATS

Progress = Callable[[int, int], None]  # what is done, and the total
Expected = tuple[str, tuple[int, ...], bool]  # a tensor's name, its shape, and whether a file must have it

_VECTOR_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def check_tensors(file: GGUFFile, expected: Iterable[Expected]) -> None:
    """A tensor that the model would not use is refused too, since the model would then not be the file's."""
    unused = dict(file.tensors)
    for name, shape, required in expected:
        tensor = unused.pop(name, None)
        if tensor is None:
            if required:
                raise file.damaged(f"it lacks the tensor {name!r}")
            continue
        if tensor.shape != shape:
            raise file.damaged(f"the tensor {name!r} has shape {tensor.shape}, and its metadata implies {shape}")
        formats = BLOCK_FORMATS if len(shape) == 2 else _VECTOR_DTYPES
        if tensor.format not in formats:
            raise UnsupportedError(
                f"{file.path} has the tensor {name!r} in the format {tensor.format}; vkattn has {', '.join(formats)}"
            )
    if unused:
        raise UnsupportedError(f"{file.path} has the tensor {next(iter(unused))!r}, for which vkattn knows no use")


@dataclass(frozen=True)
class Projection:
    """One or more of the file's matrices, with their biases, joined into one product."""

    weight: vkattn.QuantizedWeight
    bias: vkattn.Tensor | None
    sizes: tuple[int, ...]  # the rows of each

    def __call__(self, x: vkattn.Tensor, **options: Any) -> vkattn.Tensor:
        result: vkattn.Tensor = vkattn.linear(x, self.weight, self.bias, **options)
        return result


def project(x: vkattn.Tensor, projections: Sequence[Projection], **options: Any) -> list[vkattn.Tensor]:
    """x times each of the matrices that were joined, as views."""
    results = []
    for projection in projections:
        joined, ends = projection(x, **options), itertools.accumulate(projection.sizes)
        results += [joined[..., end - size : end] for size, end in zip(projection.sizes, ends, strict=True)]
    return results


class Uploader:
    """Takes tensors by their names without ".weight". `progress` is told of the bytes."""

    def __init__(self, file: GGUFFile, device: vkattn.Device, progress: Progress | None) -> None:
        self._tensors, self._device, self._progress = file.tensors, device, progress
        self._done, self._total = 0, file.nbytes

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

    def host_vector(self, name: str, suffix: str = "weight") -> HostArray:
        tensor = self._tensors[f"{name}.{suffix}"]
        self._count(tensor.data.size)
        return np.array(tensor.data.view(_VECTOR_DTYPES[tensor.format]), np.float32)

    def vector(self, name: str) -> vkattn.Tensor:
        return vkattn.to_device(self.host_vector(name), self._device)

    def projections(self, *names: str) -> list[Projection]:
        """Matrices that take the same input. Neighbours of one format are joined."""
        runs = itertools.groupby(names, lambda name: self._tensors[f"{name}.weight"].format)
        return [self.projection(*run) for _, run in runs]

    def projection(self, *names: str) -> Projection:
        matrices = [self._tensors[f"{name}.weight"] for name in names]
        sizes = tuple(matrix.shape[0] for matrix in matrices)
        weight = self._weight(matrices, (sum(sizes), matrices[0].shape[1]))
        biases = {name: self.host_vector(name, "bias") for name in names if f"{name}.bias" in self._tensors}
        if not biases:
            return Projection(weight, None, sizes)
        parts = [biases.get(name, np.zeros(size, np.float32)) for name, size in zip(names, sizes, strict=True)]
        return Projection(weight, vkattn.to_device(np.concatenate(parts), self._device), sizes)

    def _weight(self, matrices: list[StoredTensor], shape: tuple[int, int]) -> vkattn.QuantizedWeight:
        parts = [matrix.data for matrix in matrices]
        weight = vkattn.QuantizedWeight.from_parts(parts, shape, matrices[0].format, self._device)
        self._count(sum(part.size for part in parts))
        return weight

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress is not None:
            self._progress(self._done, self._total)


class StandIns(Uploader):
    """Gives weights of undefined values, one for each shape and format, with which a model can be precompiled."""

    def __init__(self, file: GGUFFile, device: vkattn.Device) -> None:
        super().__init__(file, device, None)
        self._weights: dict[object, vkattn.QuantizedWeight] = {}

    def vector(self, name: str) -> vkattn.Tensor:
        return vkattn.empty(self._tensors[f"{name}.weight"].shape, device=self._device)

    def _weight(self, matrices: list[StoredTensor], shape: tuple[int, int]) -> vkattn.QuantizedWeight:
        key = shape, matrices[0].format
        if key not in self._weights:
            self._weights[key] = vkattn.QuantizedWeight.empty(*key, self._device)
        return self._weights[key]
