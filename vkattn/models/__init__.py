"""Language models from GGUF files, written on vkattn's public API. `decoder.py` is the model's definition."""

from vkattn.models.model import Model, load

__all__ = ["Model", "load"]
