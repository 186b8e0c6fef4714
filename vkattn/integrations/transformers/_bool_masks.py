"""Who made a bool mask. `sdpa` hides where one is False, while `eager` adds it to the scores as 0 and 1.

A user's own means what it does to `sdpa`. One that an architecture makes gives that architecture two different results
in Transformers itself, and vkattn does not choose between them unasked.
"""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from vkattn import UnsupportedError
from vkattn.integrations.transformers._stand_in import StandIn

_LIBRARIES = ("transformers.", "torch.")
_ARCHITECTURES = "transformers.models."


def refuse_bool_mask_of_architecture(layer: torch.nn.Module, mask: torch.Tensor | None) -> None:
    """`layer` is the one that is calling attention. A mask that hides nothing means the same either way."""
    if mask is None or isinstance(mask, StandIn):  # which is of floats
        return
    if mask.dtype == torch.bool and not mask.all() and _made_by_architecture(layer):
        raise UnsupportedError(
            f'the model makes a bool mask for {type(layer).__name__}, which "eager" adds to the scores while "sdpa" '
            'hides keys by it, so their results differ; for that of "sdpa", use register(bool_masks_hide=True)'
        )


def _made_by_architecture(layer: torch.nn.Module) -> bool:
    """Whether no such mask came in where the user's code last called Transformers', nor could have through a hook."""
    from_layer = itertools.dropwhile(lambda frame: frame.f_locals.get("self") is not layer, _call_stack())
    frames = list(itertools.takewhile(lambda frame: _module_of(frame).startswith(_LIBRARIES), from_layer))
    modeling = [frame for frame in frames if _module_of(frame).startswith(_ARCHITECTURES)]
    if not modeling or any(getattr(frame.f_locals.get("self"), "_forward_pre_hooks", None) for frame in modeling):
        return False
    entry = frames[frames.index(modeling[-1]) :]  # the outermost model, and the wrappers that passed it its arguments
    return not any(_holds_bool_mask(_arguments(frame)) for frame in entry)


def _call_stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values.get(name) for name in (*names, rest, keywords) if name is not None]


def _holds_bool_mask(value: Any, depth: int = 3) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.dtype == torch.bool and value.ndim > 2)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(_holds_bool_mask(item, depth - 1) for item in items)
