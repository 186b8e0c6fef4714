"""Reads and writes named arrays, as .npz or .safetensors."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vkattn.dtypes import BFLOAT16, FLOAT32, HostArray
from vkattn.errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError, VkattnError


def read_arrays(path: Path, wanted: tuple[str, ...]) -> tuple[dict[str, HostArray], list[str]]:
    """The file's arrays that have a `wanted` name, and the names of the others. The contents decide the format."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
            if start[8:] == b"{" and not start.startswith(b"PK\3\4"):
                with _safetensors().safe_open(path, framework="np") as tensors:
                    return _take(list(tensors.keys()), tensors.get_tensor, wanted)
            if not start.startswith(b"PK"):
                raise InvalidArgumentError(f"{path} is {'neither .npz nor .safetensors' if start else 'empty'}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return _take(archive.files, archive.__getitem__, wanted)
    except VkattnError:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"{path} is damaged, or its arrays do not fit in memory") from None
    except Exception as error:  # zipfile, zlib, NumPy's header parser and safetensors each have their own
        if isinstance(error, OSError) and error.filename:
            raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
        raise InvalidArgumentError(f"{path} is damaged or unreadable: {' '.join(str(error).split())}") from None


def _take(names: list[str], load: Any, wanted: tuple[str, ...]) -> tuple[dict[str, HostArray], list[str]]:
    arrays = {}
    for name in filter(wanted.__contains__, names):
        try:
            array = load(name)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InvalidArgumentError(
                f"{name} holds Python objects, which are never unpickled; save numbers"
            ) from None
        if not isinstance(array, np.ndarray):
            raise ValueError(f"{name} is not an array")
        # NumPy saves bfloat16 as two bytes of no type.
        arrays[name] = array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array
    return arrays, [name for name in names if name not in wanted]


def check_target(path: Path) -> None:
    """Refuse, before any work, what `write_arrays` could not replace."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not a regular file; name an .npz or .safetensors file")
    if not path.resolve().parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: its folder does not exist")
    if _is_safetensors(path):
        _safetensors()


def write_arrays(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """The file appears whole or not at all. Its suffix decides the format; in .npz, bfloat16 widens to float32."""
    target = path.resolve()
    draft = target.with_name(f".vkattn-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if _is_safetensors(path):
                file.write(_safetensors().numpy.save(dict(arrays)))
            else:
                typed: Any = {name: x.astype(FLOAT32) if x.dtype == BFLOAT16 else x for name, x in arrays.items()}
                np.savez(file, **typed)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if draft.exists():
            draft.unlink()


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise UnsupportedError(".safetensors files need: pip install safetensors") from None
    return safetensors
