"""Adapters for other libraries. Each is imported, with its library, only when it is first named."""

import importlib
from types import ModuleType

from vkattn.errors import MissingLibraryError

_LIBRARIES = {"distributed": "torch", "onnx": "onnx", "torch": "torch", "transformers": "torch transformers"}
_LIBRARIES["flash_attn"] = "numpy"  # it stands in for its library


def __getattr__(name: str) -> ModuleType:
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        advice = f"{__name__}.{name} needs {error.name}: pip install {_LIBRARIES[name]}"
        raise MissingLibraryError(advice, name=error.name) from error
