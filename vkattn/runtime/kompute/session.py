"""The `kp` package and one of its managers. This is the only module that calls them."""

import importlib
import logging
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vkattn.dtypes import HostArray
from vkattn.errors import DeviceLostError, NoDeviceError, OutOfMemoryError, PipelineError, UnsupportedError, VkattnError
from vkattn.runtime import host_memory
from vkattn.runtime.vulkan.instance import LAYER_SETTINGS, VALIDATION_LAYER

# A tensor, image, algorithm, operation or sequence. `kp` has no type stubs.
KpObject = Any

_INSTALL_ADVICE = (
    "install it with pip install kp==0.9.0, which compiles it and needs CMake, a C++ compiler, the Vulkan "
    'headers and NumPy 1.x (see docs/backends.md); or use backend="vulkan"'
)


def import_kp() -> Any:
    """`import kp` calls `logging.basicConfig()`, which is for applications to do. It leaves a root with handlers be."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        return importlib.import_module("kp")
    except ImportError as error:
        raise UnsupportedError(f"the Kompute back end needs the kp package ({error}); {_INSTALL_ADVICE}") from None
    finally:
        root.removeHandler(placeholder)


def device_lost(detail: str) -> DeviceLostError:
    return DeviceLostError(f"the driver lost the device ({detail}); open a new Device")


@contextmanager
def _translated(doing: str, otherwise: type[VkattnError] = UnsupportedError) -> Iterator[None]:
    """kp raises RuntimeError with the name of the Vulkan result in its text."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = f"Kompute failed while {doing}: {error}"
        if "DeviceLost" in text:
            raise device_lost(text) from None
        if otherwise is PipelineError and "ErrorOutOfHostMemory" in text and host_memory.suffices_to_compile():
            raise PipelineError(text) from None
        if isinstance(error, MemoryError) or any(name in text for name in ("ErrorOutOf", "ErrorTooManyObjects")):
            raise OutOfMemoryError(f"{text}; use smaller inputs or drop tensors") from None
        raise otherwise(text) from None


@contextmanager
def _layer_environment() -> Iterator[None]:
    """kp loads the validation layer wherever it is installed, drops its messages, and crashes if it fails to load.

    Only the environment reaches kp's instance: it hides the layer or, with VKATTN_VALIDATION=1, makes it print.
    """
    if os.environ.get("VKATTN_VALIDATION") == "1":
        settings = {name.upper(): str(value).lower() for name, value in LAYER_SETTINGS.items()}
        settings |= {"DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG", "REPORT_FLAGS": "error,warn,perf"}
        wanted = {f"VK_KHRONOS_VALIDATION_{name}": value for name, value in settings.items()}
    else:
        wanted = {"VK_LOADER_LAYERS_DISABLE": VALIDATION_LAYER}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class Session:
    def __init__(self, loader_index: int) -> None:
        self._kp = kp = import_kp()
        self.has_images = hasattr(kp, "Image")
        self.submissions = 0
        # The development branch has other names than 0.9.0, under the same version number.
        self._types = getattr(kp, "MemoryTypes", None) or kp.TensorTypes
        self._to_device = getattr(kp, "OpSyncDevice", None) or kp.OpTensorSyncDevice
        self._to_host = getattr(kp, "OpSyncLocal", None) or kp.OpTensorSyncLocal
        with _translated("opening the device", NoDeviceError), _layer_environment():
            self.manager = kp.Manager(loader_index)
        try:
            self._check_numpy()
        except BaseException:
            self.close()
            raise

    def storage_tensor(self, words: HostArray) -> KpObject:
        """Device memory of the size of `words`, which are not read."""
        with _translated("allocating a tensor"):
            return self.manager.tensor_t(words, self._types.storage)

    def staged_tensor(self, words: HostArray) -> KpObject:
        """Device memory with a twin on the host, which `data()` shows."""
        with _translated("allocating a tensor"):
            return self.manager.tensor_t(words, self._types.device)

    def staged_image(self, texels: HostArray) -> KpObject:
        height, width, channels = texels.shape
        with _translated("allocating an image"):
            return self.manager.image_t(texels, width, height, channels)

    def algorithm(
        self, name: str, code: bytes, bound: Sequence[KpObject], groups: Sequence[int], constants: bytes, push: bytes
    ) -> KpObject:
        with _translated(f"making a pipeline of {name}", PipelineError):
            return self.manager.algorithm(list(bound), code, list(groups), _words(constants), _words(push))

    def sequence(
        self, algorithm: KpObject, push: bytes, upload: KpObject = None, download: KpObject = None
    ) -> KpObject:
        """One dispatch, after an upload and before a download: kp has a barrier for those orders and no other.

        A sequence can be evaluated many times, but recorded only once: its command pool does not allow a reset.
        """
        with _translated("recording commands"):
            sequence = self.manager.sequence()
            if upload is not None:
                sequence.record(self._to_device([upload]))
            sequence.record(self._kp.OpAlgoDispatch(algorithm, _words(push)))
            if download is not None:
                sequence.record(self._to_host([download]))
            return sequence

    def sync(self, staged: KpObject, *, upload: bool) -> None:
        """Copy a staged tensor or image to the device, or back."""
        with _translated("recording commands"):
            sequence = self.manager.sequence().record((self._to_device if upload else self._to_host)([staged]))
        self.evaluate(sequence)

    def evaluate(self, sequence: KpObject) -> None:
        self.finish(self.steps([sequence]))

    def steps(self, sequences: Sequence[KpObject]) -> Iterator[object]:
        """Each step takes a sequence and evaluates it with no Python between, so Ctrl-C skips or repeats none."""
        return map(operator.methodcaller("eval"), sequences)

    def finish(self, steps: Iterator[object]) -> None:
        """Submit each and wait. The wait and the next submission make its writes visible to all later work."""
        with _translated("running commands"):
            for _ in steps:
                self.submissions += 1

    def close(self) -> None:
        self.manager.destroy()

    def _check_numpy(self) -> None:
        words = np.arange(1, 65, dtype=np.uint32)
        tensor = self.staged_tensor(words)
        if not np.array_equal(tensor.data(), words):
            raise UnsupportedError(
                f"this build of kp returns wrong data with NumPy {np.__version__}; "
                'install "numpy<2", or use backend="vulkan"'
            )


def _words(packed: bytes) -> HostArray:
    """As integers, constants keep every bit. A list of floats would pass through doubles, which alter NaNs."""
    return np.frombuffer(packed, np.uint32)
