"""The optional libraries of `vkattn.models`, each imported only when it is needed."""

import importlib
import logging
import re
from typing import Any

from vkattn.errors import MissingLibraryError, UnsupportedError

_OLDEST_TRANSFORMERS = "5.27"  # as in the `models` extra
_REQUIREMENT = f'"transformers>={_OLDEST_TRANSFORMERS}"'


def library(name: str) -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()  # Transformers remarks on its absence, and none is needed here

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        if name.partition(".")[0] == "transformers":
            _refuse_older(importlib.import_module("transformers").__version__)
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        advice = f"vkattn.models needs {error.name}: pip install gguf jinja2 {_REQUIREMENT}"
        raise MissingLibraryError(advice, name=error.name) from error
    finally:
        logger.removeFilter(is_relevant)


def _refuse_older(version: str) -> None:
    found, oldest = ([int(part) for part in re.findall(r"\d+", each)[:2]] for each in (version, _OLDEST_TRANSFORMERS))
    if found < oldest:
        raise UnsupportedError(
            f"the tokenizer of vkattn.models needs Transformers {_OLDEST_TRANSFORMERS} or later, but {version} is "
            f"installed: pip install {_REQUIREMENT}"
        )
