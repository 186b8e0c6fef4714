"""What the source module of an architecture tells about its attention."""

import functools
import inspect
import sys
from typing import Any, NoReturn

from transformers import PreTrainedModel

from vkattn import UnsupportedError

_registered_names: set[str] = set()


@functools.cache
def names_eager_reads(layer_class: type) -> frozenset[str] | None:
    """The keywords that the eager attention of such a layer can read, or None if it has no such function."""
    forward = inspect.unwrap(getattr(layer_class, "forward", layer_class))
    if not inspect.isfunction(forward):
        return None
    named = (value for name, value in forward.__globals__.items() if "eager_attention" in name)
    codes = [inspect.unwrap(function).__code__ for function in named if inspect.isfunction(function)]
    if not codes:
        return None
    parameters = (name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return frozenset([*parameters, *(text for code in codes for text in code.co_consts if isinstance(text, str))])


def is_transformers_own(layer_class: type) -> bool:
    """Whether the `forward` of such a layer is part of Transformers, and so written for its eager attention."""
    return str(getattr(getattr(layer_class, "forward", None), "__module__", "")).startswith("transformers.")


def refuse_own_attention(config: Any) -> None:
    """Such a model accepts any implementation's name, and would then run without vkattn and without a word."""
    if config is not None and _has_own_attention(type(config).__module__.replace(".configuration_", ".modeling_")):
        _refuse(f"{config.model_type} models")


def explain_closed_tables(name: str) -> None:
    """Make the models that look `name` up in a table of their own attention classes say so, and not raise KeyError.

    They do that while they are built, before any function that `register` can hand to Transformers is called. So this
    wraps the method by which a new model checks its implementation's name.
    """
    if not _registered_names:
        check = PreTrainedModel.get_correct_attn_implementation

        @functools.wraps(check)
        def check_and_fill_tables(model: Any, *arguments: Any, **keywords: Any) -> Any:
            chosen = check(model, *arguments, **keywords)
            if chosen in _registered_names:
                for base in type(model).__mro__:
                    _fill_tables(base.__module__, chosen)
            return chosen

        PreTrainedModel.get_correct_attn_implementation = check_and_fill_tables
    _registered_names.add(name)


def _fill_tables(module: str, name: str) -> None:
    for title, table in getattr(sys.modules.get(module), "__dict__", {}).items():
        if title.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(name, functools.partial(_refuse, f"{table['eager'].__name__} layers"))


def _refuse(subject: str, /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise UnsupportedError(
        f'{subject} compute attention themselves, so vkattn cannot replace it; use attn_implementation="eager"'
    )


@functools.cache
def _has_own_attention(modeling_module: str) -> bool:
    if ".modeling_" not in modeling_module or modeling_module not in sys.modules:
        return False
    names = vars(sys.modules[modeling_module])
    defined = (name for name, value in names.items() if isinstance(value, type) and value.__module__ == modeling_module)
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in defined)
