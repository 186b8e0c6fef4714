"""Files remembered per device and driver version. A missing, damaged or unwritable file is never an error."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import platformdirs

from vkattn.runtime.capabilities import Capabilities

_DIGEST_BYTES = hashlib.sha256().digest_size


def _identity(capabilities: Capabilities) -> bytes:
    return repr((capabilities.name, capabilities.vendor_id, capabilities.device_id, capabilities.driver)).encode()


def folder() -> Path:
    return Path(os.environ.get("VKATTN_CACHE_DIR") or platformdirs.user_cache_dir("vkattn", appauthor=False))


def path(capabilities: Capabilities, name: str) -> Path:
    return folder() / hashlib.sha256(_identity(capabilities)).hexdigest()[:16] / name


def read_bytes(capabilities: Capabilities, name: str) -> bytes | None:
    """What `write_bytes` stored for this device and driver, or None."""
    return read_checked(path(capabilities, name), _identity(capabilities))


def write_bytes(capabilities: Capabilities, name: str, data: bytes) -> bool:
    return write_checked(path(capabilities, name), _identity(capabilities), data)


def read_checked(file: Path, key: bytes) -> bytes | None:
    """What `write_checked` stored under this key, or None. Drivers crash on less, hence the checksum."""
    stored = _read(file) or b""
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if digest == hashlib.sha256(key + data).digest() else None


def write_checked(file: Path, key: bytes, data: bytes) -> bool:
    return _write(file, hashlib.sha256(key + data).digest() + data)


def read_json(capabilities: Capabilities, name: str) -> dict[str, Any]:
    """The stored object, or an empty one. People may edit these files, so check the values."""
    try:
        value = json.loads(_read(path(capabilities, name)) or b"")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def write_json(capabilities: Capabilities, name: str, value: dict[str, Any]) -> bool:
    return _write(path(capabilities, name), json.dumps(value, indent=1, sort_keys=True).encode())


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None


def _write(file: Path, data: bytes) -> bool:
    """Replace the file in one step, so that another process sees the old one or the new one. True if it worked."""
    temporary = None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.")
        with open(descriptor, "wb") as stream:
            stream.write(data)
        os.replace(temporary, file)
    except OSError:
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        return False
    return True
