"""The errors that vkattn raises. A message names the argument, what it was, and what to do."""


class VkattnError(Exception):
    """The base of every vkattn error."""


class InvalidArgumentError(VkattnError, ValueError):
    """An argument is wrong on any device."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument is of a type that Python's own functions answer with `TypeError`."""


class InvalidIndexError(InvalidArgumentError, IndexError):
    """An index or an axis is outside its array."""


class UnsupportedError(VkattnError):
    """The call is valid, but this device, back end or kernel cannot run it."""


class MissingLibraryError(UnsupportedError, ModuleNotFoundError):
    """An optional library is not installed."""


class PipelineError(UnsupportedError):
    """The driver refused to compile a kernel. Nothing of that dispatch has run, and another kernel may work."""


class NoDeviceError(VkattnError):
    """There is no Vulkan loader, driver or matching device."""


class UnknownDeviceError(NoDeviceError, InvalidArgumentError):
    """`device=` names none of the machine's devices."""


class OutOfMemoryError(VkattnError):
    """The device or the host cannot hold what the call needs."""


class DeviceLostError(VkattnError):
    """The driver lost the device. Its tensors are gone; open a new `Device`."""


class ShaderCompileError(VkattnError):
    """A shader did not compile, or no usable compiler was found."""
