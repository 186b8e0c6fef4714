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


def path(capabilities: Capabilities, name: str) -> Path:
    root = os.environ.get("VKATTN_CACHE_DIR") or platformdirs.user_cache_dir("vkattn", appauthor=False)
    return Path(root, hashlib.sha256(_identity(capabilities)).hexdigest()[:16], name)


def read_bytes(capabilities: Capabilities, name: str) -> bytes | None:
    """What `write_bytes` stored for this device and driver, or None. Drivers crash on less, hence the checksum."""
    stored = _read(path(capabilities, name)) or b""
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if digest == hashlib.sha256(_identity(capabilities) + data).digest() else None


def write_bytes(capabilities: Capabilities, name: str, data: bytes) -> bool:
    return _write(path(capabilities, name), hashlib.sha256(_identity(capabilities) + data).digest() + data)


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
