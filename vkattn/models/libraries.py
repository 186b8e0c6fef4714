"""The optional libraries of `vkattn.models`, each imported only when it is needed."""

import importlib
import logging
from typing import Any

from vkattn.errors import MissingLibraryError


def library(name: str) -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()  # Transformers remarks on its absence, and none is needed here

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        advice = f'vkattn.models needs {error.name}: pip install gguf jinja2 "transformers>=5.27"'
        raise MissingLibraryError(advice, name=error.name) from error
    finally:
        logger.removeFilter(is_relevant)
