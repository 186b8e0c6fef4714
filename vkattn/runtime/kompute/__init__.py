"""The back end that runs on Kompute's `kp` package."""

from vkattn.runtime.kompute.backend import KomputeDispatcher

__all__ = ["KomputeDispatcher"]
