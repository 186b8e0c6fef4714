"""Weights, and what follows from them and from sizes alone. PyTorch computes each such constant for one upload."""

import ctypes
import functools
import hashlib
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.weak import WeakIdKeyDictionary

from vkattn import Device, QuantizedWeight, Tensor
from vkattn.dtypes import HostArray
from vkattn.integrations.torch._compile.nodes import Sizes, is_constant, spec
from vkattn.integrations.torch._compile.transfers import Upload

T = TypeVar("T")
# By their keys, each with the fingerprints of the weights that it is made from.
Uploads = dict[Hashable, tuple[object, frozenset[bytes]]]

_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_SAMPLES = 16
_serials, _counter = WeakIdKeyDictionary(), itertools.count()
# Shared by all graphs and shapes. An upload lasts while one of them holds it.
_on_devices: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Watch:
    """Tells whether weights have changed, and keeps none of them alive.

    PyTorch counts writes to a tensor, but not those through `.data` or NumPy. So a few elements of each are compared
    as well, which one gather over their addresses reads.
    """

    def __init__(self, weights: Sequence[Any]) -> None:
        self._counted = [not weight.is_inference() for weight in weights]
        self._state = self._state_of(weights)
        # A new `.data` may get the address of one that was freed.
        self._storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
        sampled = [_sampled_addresses(weight) for weight in weights]
        addresses = np.concatenate([np.empty(0, np.intp), *sampled])
        lowest, highest = (int(addresses.min()), int(addresses.max())) if addresses.size else (0, 0)
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * (highest - lowest + 1)).from_address(lowest))
        self._offsets = addresses - lowest
        self._samples = self._memory.take(self._offsets).tobytes()
        ends = list(itertools.accumulate(map(len, sampled), initial=0))
        self.fingerprints = [
            _fingerprint(weight, self._samples[start:end])
            for weight, (start, end) in zip(weights, itertools.pairwise(ends), strict=True)
        ]

    def _state_of(self, weights: Sequence[Any]) -> object:
        versions = [weight._version for weight in itertools.compress(weights, self._counted)]
        return versions, [(weight.data_ptr(), weight.nbytes) for weight in weights]

    def is_current(self, weights: Sequence[Any]) -> bool:
        """The memory is read only once it is certain that the weights still own it."""
        if self._state_of(weights) != self._state or any(storage() is None for storage in self._storages):
            return False
        return bool(self._memory.take(self._offsets).tobytes() == self._samples)


def _sampled_addresses(weight: Any) -> HostArray:
    """Of each byte of a few elements. Steps of the golden ratio spread them over both rows and columns."""
    count = weight.numel() if weight.data_ptr() else 0
    picked = np.arange(count) if count <= _SAMPLES else (np.arange(_SAMPLES) * 0.6180339887 % 1 * count).astype(np.intp)
    offsets = np.zeros_like(picked)
    for size, stride in zip(weight.shape[::-1], weight.stride()[::-1], strict=True):
        picked, index = np.divmod(picked, max(size, 1))
        offsets += index * stride
    addresses: HostArray = weight.data_ptr() + offsets[:, None] * weight.itemsize + np.arange(weight.itemsize)
    return addresses.ravel()


def _fingerprint(weight: Any, samples: bytes) -> bytes:
    version = None if weight.is_inference() else weight._version
    layout = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    serials = [_serials.setdefault(each, next(_counter)) for each in (weight, weight.untyped_storage())]
    return _digest(serials, version, layout, samples)


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


class Constants:
    """Those of one call. A constant's key says how it is computed, so an equal one is found with no computing."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Mapping[Node, Any],
        fingerprints: Mapping[Node, bytes],
        sizes: Sizes,
        device: Device,
        held: Uploads,
    ) -> None:
        """What is uploaded, or found on the device, is added to `held`."""
        self._sizes, self._device, self._held = sizes, device, held
        self._given = dict(inputs)  # and numbers, which are computed at once
        self._keys: dict[Node, object] = {}
        self._sources: dict[Node, frozenset[bytes]] = {}
        for node in filter(is_constant, module.graph.nodes):
            sources = frozenset[bytes]().union(*(self._sources[each] for each in node.all_input_nodes))
            if node in fingerprints:
                key: object = fingerprints[node]
                sources = frozenset([fingerprints[node]])
            elif node.op == "get_attr":
                self._given[node] = operator.attrgetter(node.target)(module)
                key = _fingerprint(self._given[node], b"")
            elif node.op == "placeholder" or not (spec(node) or isinstance(node.meta.get("val"), tuple | list)):
                key = self._given[node] = self.value(node)
            else:
                key = _digest(
                    node.target, spec(node) and spec(node).dtype, map_arg((node.args, node.kwargs), self._keys.get)
                )
            self._keys[node], self._sources[node] = key, sources

    def value(self, node: Node) -> Any:
        """On the host."""
        known: dict[Node, Any] = {}
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self._given:
                known[pending.pop()] = self._given[last]
            elif missing := [each for each in last.all_input_nodes if each not in known]:
                pending += missing
            elif pending.pop() not in known:
                args, kwargs = map_arg((last.args, last.kwargs), known.get)
                known[last] = last.target(*args, **kwargs)
        return known[node]

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._sizes.all(spec(node).shape)

    def tensor(self, node: Node) -> Tensor:
        return self._once("tensor", [node], lambda: self._upload(_uniform_axes_broadcast(self.value(node))))

    def matrix(self, nodes: Sequence[Node], axes: Sequence[int] = (0, 1)) -> QuantizedWeight:
        """The rows of `nodes` one after another. Their other axes become one, in the order of `axes`."""

        def make() -> QuantizedWeight:
            parts = [self.value(node).permute(*axes).flatten(1) for node in nodes]
            return self._matrix(parts[0] if len(parts) == 1 else torch.cat(parts))

        return self._once(("matrix", *axes), nodes, make)

    def bias(self, nodes: Sequence[Node | None], weights: Sequence[Node]) -> Tensor | None:
        """That of `matrix(weights)`."""
        if not any(nodes):
            return None
        rows = [self._shape(weight)[0] for weight in weights]

        def make() -> Tensor:
            parts = [torch.zeros(n) if node is None else self.value(node) for node, n in zip(nodes, rows, strict=True)]
            return self._upload(torch.cat([part.float() for part in parts]))

        return self._once(("bias", *rows, *map(bool, nodes)), [node for node in nodes if node], make)

    def ones(self, length: int) -> QuantizedWeight:
        """One row, whose product with a token is its sum."""
        return self._once(("ones", length), [], lambda: self._matrix(torch.ones(1, length)))

    def _matrix(self, values: Any) -> QuantizedWeight:
        return QuantizedWeight.from_bytes(values.contiguous(), values.shape, _FORMATS[values.dtype], self._device)

    def _upload(self, values: Any) -> Tensor:
        upload = Upload(values, self._device)
        upload.write(values)
        return upload.tensor

    def _once(self, form: Hashable, nodes: Sequence[Node], make: Callable[[], T]) -> T:
        key = (self._device, form, *(self._keys[node] for node in nodes))
        found: T | None = _on_devices.get(key)
        if found is None:
            found = _on_devices[key] = make()
        self._held[key] = found, functools.reduce(operator.or_, (self._sources[node] for node in nodes), frozenset())
        return found


def _uniform_axes_broadcast(values: Any) -> Any:
    """Transformers builds a padding mask from a term that is True for every query. This keeps it one row per item."""
    stored = values
    for axis in range(values.ndim if values.dtype == torch.bool else 0):
        if bool((stored == stored.narrow(axis, 0, 1)).all()):
            stored = stored.narrow(axis, 0, 1)
    return stored.expand(values.shape)
