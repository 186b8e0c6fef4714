"""Runs an ATen graph: the host's turns in PyTorch, and the device's as graphs that are captured for each shape."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkattn import Device, OutOfMemoryError, Tensor, UnsupportedError
from vkattn.core.arrays import DeviceLike, common_device
from vkattn.integrations.torch._compile import explanation
from vkattn.integrations.torch._compile.constants import Constants, Uploads, Watch
from vkattn.integrations.torch._compile.fusion import fuse
from vkattn.integrations.torch._compile.layers import find_layers
from vkattn.integrations.torch._compile.nodes import Sizes, annotate, has_effects, symbols_in
from vkattn.integrations.torch._compile.partition import partition
from vkattn.integrations.torch._compile.placement import number_turns, place
from vkattn.integrations.torch._compile.turn import CapturedTurn, Setting

MOST_SHAPES = 16  # that stay captured, for each graph and set of weights


class _RefusedError(Exception):
    """A turn cannot be captured."""


class _StaleError(Exception):
    """The weights are not those that were captured."""


class Captures:
    """The device's turns for one set of input shapes."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.turns: dict[int, CapturedTurn] = {}
        self.kept: dict[Node, Tensor] = {}
        self.held: Uploads = {}
        self.refusal: str | None = None  # a dynamic size may turn out to be past a limit


class Binding:
    """One set of weights. Dynamo runs the same graph on several if a model repeats a compiled block."""

    def __init__(self, weights: Sequence[Any], forget: Callable[[Any], object]) -> None:
        self._references = [weakref.ref(weight, forget) for weight in weights]
        self.watch = Watch(weights)
        self.shapes: OrderedDict[Hashable, Captures] = OrderedDict()  # the least recently used first
        self.spared: Uploads = {}  # from captures that were dropped, until the next is whole

    def drop_captures(self, but: Captures | None = None) -> None:
        current = set(self.watch.fingerprints)
        uploads = [self.spared, *(captures.held for captures in self.shapes.values())]
        self.spared = {key: upload for each in uploads for key, upload in each.items() if upload[1] <= current}
        self.shapes = OrderedDict((key, captures) for key, captures in self.shapes.items() if captures is but)


class Program:
    def __init__(self, module: GraphModule, weights: Sequence[int], device: DeviceLike | None) -> None:
        """`weights` are the positions of the inputs that seldom change: parameters and buffers."""
        self._unchanged, self._weights, self._device = module, list(weights), device
        self._split: Callable[..., Any] | None = None
        self._bindings: dict[Hashable, Binding] = {}
        self._lock = threading.RLock()  # calls share the captures' buffers

    def run(self, *args: Any) -> Any:
        device = common_device(self._device, {})
        with self._lock, explanation.inside_graph():
            if self._split is None:
                self._split = self._prepare(args, device)
            weights = [args[index] for index in self._weights]
            binding = self._binding(weights)
            captures = self._captures(binding, args, device)
            # Reading the weights' state takes a while, so a call that can be repeated does it as the device works.
            checks_later = self._is_repeatable and 0 in captures.turns
            if checks_later or binding.watch.is_current(weights):
                with contextlib.suppress(_StaleError):
                    return self._run(self._split, binding, captures, args, weights if checks_later else None)
            binding.watch = Watch(weights)
            binding.drop_captures()
            return self._run(self._split, binding, self._captures(binding, args, device), args, None)

    def _run(
        self, split: Callable[..., Any], binding: Binding, captures: Captures, args: Sequence[Any], unchecked: Any
    ) -> Any:
        """`unchecked` are the weights, if they may have changed."""
        constants: list[Constants] = []

        def run_turn(number: int, *inputs: Any) -> Any:
            if number not in captures.turns:
                constants[:] = constants or [self._constants(binding, captures, args)]
                captures.turns[number] = self._capture(number, inputs, binding, captures, constants[0])
            turn = captures.turns[number]
            turn.start(inputs)
            if number == 0 and unchecked is not None and not binding.watch.is_current(unchecked):
                raise _StaleError
            results = turn.finish()
            explanation.note_turn(self._turns[number], turn, results)
            return results[0] if len(results) == 1 else results

        if captures.refusal is None:
            try:
                results = split(run_turn, captures.setting.sizes, *args)
            except _RefusedError as error:
                captures.refusal = f"the device refuses this graph at these shapes: {error}"
                warnings.warn(f"PyTorch runs it, as {captures.refusal}", RuntimeWarning, stacklevel=1)
            else:
                binding.spared = {}
                explanation.note_graph(self._module.graph)
                return results
        explanation.note_graph(self._unchanged.graph, captures.refusal)
        return self._unchanged(*args)

    def _prepare(self, args: Sequence[Any], device: Device) -> Callable[..., Any]:
        """At the first call, where an error reaches the caller as it is, and not wrapped by Dynamo."""
        self._weights = [index for index in self._weights if _can_be_watched(args[index])]
        self._others = sorted(set(range(len(args))) - set(self._weights))
        graph = copy.deepcopy(self._unchanged.graph)
        self._module = GraphModule(self._unchanged, graph)
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        with graph.inserting_before():
            self._sizes = graph.placeholder("sizes")
        annotate(graph, [self._inputs[index] for index in self._weights], self._sizes)
        find_layers(graph)
        place(graph, device)
        fuse(graph)
        numbers = number_turns(graph)
        self._is_repeatable = not any(numbers[node] == 0 and has_effects(node) for node in graph.nodes)
        split, self._turns = partition(self._module, numbers)
        return split

    def _binding(self, weights: Sequence[Any]) -> Binding:
        key, bindings = tuple(map(id, weights)), self._bindings
        if key not in bindings:
            bindings[key] = Binding(weights, lambda _: bindings.pop(key, None))
        return bindings[key]

    def _captures(self, binding: Binding, args: Sequence[Any], device: Device) -> Captures:
        full_precision = _wants_full_precision()
        key = (device, full_precision, *(_layout(args[index]) for index in self._others))
        if key not in binding.shapes:
            pairs = (symbols_in(node.meta.get("val"), given) for node, given in zip(self._inputs, args, strict=True))
            sizes = Sizes({symbol: value for each in pairs for symbol, value in each.items()})
            binding.shapes[key] = Captures(Setting(device, sizes, full_precision))
            if len(binding.shapes) > MOST_SHAPES:
                binding.spared |= binding.shapes.popitem(last=False)[1].held
        binding.shapes.move_to_end(key)
        return binding.shapes[key]

    def _constants(self, binding: Binding, captures: Captures, args: Sequence[Any]) -> Constants:
        device, sizes, _ = captures.setting
        inputs = {self._sizes: sizes, **dict(zip(self._inputs, args, strict=True))}
        weights = (self._inputs[index] for index in self._weights)
        fingerprints = dict(zip(weights, binding.watch.fingerprints, strict=True))
        return Constants(self._module, inputs, fingerprints, sizes, device, captures.held)

    def _capture(
        self, number: int, inputs: Sequence[Any], binding: Binding, captures: Captures, constants: Constants
    ) -> CapturedTurn:
        try:
            return CapturedTurn(self._turns[number], inputs, captures.setting, constants, captures.kept)
        except UnsupportedError as error:
            raise _RefusedError(str(error)) from None
        except OutOfMemoryError:
            if len(binding.shapes) == 1:
                raise
        binding.drop_captures(but=captures)
        return self._capture(number, inputs, binding, captures, constants)


def _can_be_watched(value: Any) -> bool:
    """Nothing counts the writes to a tensor of `inference_mode`. Of those, only a parameter is taken to stay."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return is_plain and (isinstance(value, torch.nn.Parameter) or not value.is_inference())


def _layout(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride() if value.layout == torch.strided else None
    return value if isinstance(value, int | float) else None


def _wants_full_precision() -> bool:
    try:
        return bool(torch.get_float32_matmul_precision() == "highest")
    except RuntimeError:  # the back ends of PyTorch have settings of their own, which disagree
        return True
