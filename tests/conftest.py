"""Fixtures, markers and the checks that hold for every test.

VKATTN_TEST_CONFIG names the configuration (the driver, subgroup size or back end) that the run is meant for, and
selects its tests; unset, every test runs on the default device. With VKATTN_VALIDATION=1, any message from the Khronos
validation layer fails the test.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from device_features import needs
from hypothesis import HealthCheck, settings
from made_up_backend import offer_only

import vkattn
from vkattn.core import tuning
from vkattn.core.matrix_order import assume_unknown
from vkattn.ops.attention.plan.routes import FUSED_ROUTES

CONFIGURATION = os.environ.get("VKATTN_TEST_CONFIG", "")
MARKERS = {
    "once": "does not depend on the driver, or is heavy: of the configurations, only `current` runs it",
    "kompute": "with `once`: the `kompute` configuration runs it too",
    "subgroups": "the configurations with subgroups of 4 and 16 run it too",
    "gpu": "needs a real GPU",
}


def _lavapipe(device):
    return "llvmpipe" in device.name and device.backend == "vulkan"


CONFIGURATIONS = {
    "debian": _lavapipe,
    "current": lambda device: _lavapipe(device) and "cooperative_matrix" in device.capabilities.features,
    "subgroup4": lambda device: _lavapipe(device) and device.capabilities.subgroup_size == 4,
    "subgroup16": lambda device: _lavapipe(device) and device.capabilities.subgroup_size == 16,
    "swiftshader": lambda device: "SwiftShader" in device.name and device.backend == "vulkan",
    "kompute": lambda device: device.backend == "kompute",
}

settings.register_profile(
    "vkattn", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vkattn")


def pytest_configure(config):
    if CONFIGURATION and CONFIGURATION not in CONFIGURATIONS:
        raise pytest.UsageError(f"VKATTN_TEST_CONFIG is {CONFIGURATION!r}; choose from {', '.join(CONFIGURATIONS)}")
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if CONFIGURATION == "kompute":
        os.environ.setdefault("VKATTN_BACKEND", "kompute")
    folder = os.environ["VKATTN_CACHE_DIR"] = tempfile.mkdtemp(prefix="vkattn-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def _in_configuration(item):
    if CONFIGURATION in ("", "current"):
        return True
    if item.get_closest_marker("once"):
        return CONFIGURATION == "kompute" and bool(item.get_closest_marker("kompute"))
    return not CONFIGURATION.startswith("subgroup") or bool(item.get_closest_marker("subgroups"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _in_configuration(item)])
    items[:] = filter(_in_configuration, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and vkattn.default_device().capabilities.type == "software":
        pytest.skip("needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In Kompute's own instance, the validation layer can only print its messages."""
    report = yield
    if report.passed and re.search(r"^Validation (Error|Warning|Performance Warning): \[", report.capstdout, re.M):
        report.outcome, report.longrepr = "failed", "the validation layer printed messages"
    return report


def take_validation_messages():
    instance = sys.modules.get("vkattn.runtime.vulkan.instance")
    if instance is None:
        return []
    messages = instance.validation_messages[:]
    del instance.validation_messages[: len(messages)]
    return messages


def _fail_on_validation_messages():
    if messages := take_validation_messages():
        pytest.fail(f"{len(messages)} validation messages:\n" + "\n".join(messages[:3]), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def configuration():
    """The configuration's name, once it is certain that the tests run on its driver."""
    if CONFIGURATION and not CONFIGURATIONS[CONFIGURATION](device := vkattn.default_device()):
        pytest.exit(f"configuration {CONFIGURATION} would run on {device}, {device.capabilities.driver}", returncode=1)
    yield CONFIGURATION
    if (device := vkattn.runtime.process.this_process.default) is not None:
        device.close()  # the layer reports leaked handles now
    _fail_on_validation_messages()


@pytest.fixture(autouse=True)
def validation_messages():
    """Fails the test on any message. A test that expects some takes them by calling this."""
    yield take_validation_messages
    _fail_on_validation_messages()


@pytest.fixture(scope="session", autouse=True)
def no_truth_tests_of_tensors():
    """`if tensor:` waits for the device and reads its value. In the package, that is always a slip for `is None`."""
    truth = vkattn.Tensor.__bool__

    def checked(tensor):
        in_package = sys._getframe(1).f_globals["__name__"].startswith("vkattn.")
        assert not (in_package and tensor.size == 1), "write `tensor is not None`"  # any other size raises anyway
        return truth(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vkattn.Tensor, "__bool__", checked)
        yield


@pytest.fixture
def device():
    """The default device, which all tests share: do not close it."""
    return vkattn.default_device()


@pytest.fixture
def make_device(validation_messages):
    """Opens `Device(**kwargs)`, and closes it after the test."""
    opened = []

    def make(*args, **kwargs):
        opened.append(vkattn.Device(*args, **kwargs))
        return opened[-1]

    yield make
    for device in opened:
        device.close()


@pytest.fixture
def pretend(monkeypatch, make_device):
    """Opens a made-up device from its capabilities. Nothing runs on it, and every read gives zeros."""

    def open_device(capabilities):
        offer_only(capabilities, monkeypatch)
        return make_device(0)

    return open_device


LARGE_TILES = pytest.param("coopmat, large tiles", marks=pytest.mark.gpu)


@pytest.fixture
def large_tiles(device, monkeypatch):
    """Gives calls on few keys the tiles of long ones, which small tests would otherwise never reach on a GPU."""
    monkeypatch.setattr("vkattn.ops.attention.routing.fitted_to_call", lambda capabilities, heads, *call: heads)
    tuning.plans(device).clear()
    yield
    tuning.plans(device).clear()


def kernel_named(request, device):
    kernel, _, form = request.param.partition(", ")
    if kernel == "coopmat":
        needs(device, "cooperative_matrix")
    if form == "large tiles":
        request.getfixturevalue("large_tiles")
    return kernel


@pytest.fixture(params=[*FUSED_ROUTES, LARGE_TILES])
def fused(request, device):
    """The name of each fused attention kernel that the device has."""
    if CONFIGURATION == "kompute" and request.param == "portable":
        pytest.skip("the configuration is about the back end, which `decode` uses in the same way")
    return kernel_named(request, device)


@pytest.fixture(params=[*FUSED_ROUTES, LARGE_TILES, "coopmat, any layout"])
def target(request, device, make_device):
    """(device, kernel) for each fused attention kernel, and for the variant that knows no fragment layout."""
    kernel = kernel_named(request, device)
    return (assume_unknown(make_device()) if request.param.endswith("any layout") else device), kernel


@pytest.fixture
def run_python():
    """Runs source in a new process, which must exit with 0 and leave stderr empty. Returns what it printed."""

    def run(source, **environment):
        paths = os.pathsep.join([str(Path(vkattn.__file__).parents[1]), str(Path(__file__).parent), *sys.path])
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            env=os.environ | {"PYTHONPATH": paths} | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        if done.returncode or done.stderr:
            pytest.fail(f"exit status {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False)
        return done.stdout

    return run


@pytest.fixture
def vulkan_only(device):
    """For tests that look inside the direct back end."""
    if device.backend != "vulkan":
        pytest.skip("looks inside the direct Vulkan back end")
