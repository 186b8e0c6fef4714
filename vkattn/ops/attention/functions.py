"""A user's `score_mod` and `mask_mod`, traced into programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vkattn.core.expressions.program import Program
from vkattn.core.expressions.tables import MOST_HEADER_WORDS, TableProgram, table_words, trace_with_tables
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import BOOL, FLOAT32, INT32
from vkattn.runtime.device import Device

UserFunction = Callable[..., Any] | None

_INDICES = (INT32,) * 4  # b, h, q_idx and kv_idx


class Traced(NamedTuple):
    """The functions' arrays are still the user's."""

    score_mod: TableProgram | None
    mask_mod: TableProgram | None

    def arrays(self) -> dict[str, object]:
        return {
            f"array {number} of {name}": table
            for name, function in zip(self._fields, self, strict=True)
            for number, table in enumerate(function.tables if function else ())
        }


class Function(NamedTuple):
    """A traced function whose arrays are on the device."""

    program: Program
    used: frozenset[int]
    header: tuple[int, ...]  # always MOST_HEADER_WORDS long
    tables: Tensor | None


def traced(score_mod: UserFunction, mask_mod: UserFunction) -> Traced | None:
    """Each call traces anew, since what a function closes over may have changed."""
    return None if score_mod is None and mask_mod is None else _guarded_trace(score_mod, mask_mod)


def _trace(score_mod: UserFunction, mask_mod: UserFunction) -> Traced:
    return Traced(
        None if score_mod is None else trace_with_tables("score_mod", score_mod, (FLOAT32, *_INDICES), FLOAT32),
        None if mask_mod is None else trace_with_tables("mask_mod", mask_mod, _INDICES, BOOL),
    )


_guarded_trace = torch_guarded(_trace, "attention")


def on_device(function: TableProgram | None, device: Device) -> Function | None:
    if function is None:
        return None
    header = function.header + (0,) * (MOST_HEADER_WORDS - len(function.header))
    return Function(function.program, function.used, header, table_words(device, function.tables))
