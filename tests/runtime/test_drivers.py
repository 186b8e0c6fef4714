"""What differs among drivers that the tests cannot run on: their answers are made up, and a software driver runs."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
from attention_cases import FP32, normal, qkv
from quantized import random_weight

import vkattn
from vkattn.compiler import float_controls
from vkattn.compiler.declarations import Declarations
from vkattn.compiler.library import load_module
from vkattn.compiler.spirv import Decoration, Op, instructions
from vkattn.runtime import vendors
from vkattn.runtime.vulkan import backend, loader, physical
from vkattn.runtime.vulkan.api import ffi, vk

pytestmark = pytest.mark.once
PRESERVE_FP32 = (4461, 32)


@pytest.fixture
def answering(vulkan_only, device):
    """The physical device, as if its driver had given these answers. `structs` have fields for `_query`."""

    def make(name, vendor, kind="INTEGRATED", driver=("other", 0), version=1, **structs):
        real = physical.physical_devices()[device.index]
        made_up = copy.copy(real)
        vars(made_up).pop("needs_float_controls", None)
        made_up.properties = properties = ffi.new("VkPhysicalDeviceProperties *", real.properties[0])
        properties.deviceName, properties.vendorID, properties.driverVersion = name.encode() + b"\0", vendor, version
        properties.deviceType = getattr(vk, f"VK_PHYSICAL_DEVICE_TYPE_{kind}_GPU")
        made_up._driver = vk.VkPhysicalDeviceDriverProperties(driverName=driver[0].encode(), driverID=driver[1])
        made_up.vendor = vendors.vendor_of(vendor, name)
        made_up._matrix_shapes = lambda *_: ()
        made_up.extensions = frozenset(each for each in real.extensions if each.startswith(("VK_KHR", "VK_EXT")))
        made_up._query = lambda struct, *rest: (
            getattr(vk, f"VkPhysicalDevice{struct}")(**structs[struct])
            if struct in structs
            else physical.PhysicalDevice._query(made_up, struct, *rest)
        )
        made_up.capabilities = made_up._capabilities()
        return made_up

    return make


@pytest.fixture
def open_on(device, make_device, monkeypatch):
    """Opens a device with that driver's answers but its own plans. `codes` gets the modules that the driver sees."""

    def open_device(made_up):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "physical_devices", lambda: {device.index: made_up})
            opened = make_device(device.index)
        calls, opened.codes = opened.dispatcher.context.calls, []
        create = calls.vkCreateShaderModule

        def listening(handle, info, *rest):
            opened.codes.append(ffi.buffer(info.pCode, info.codeSize)[:])
            return create(handle, info, *rest)

        calls.vkCreateShaderModule = listening
        return opened

    return open_device


def molten(answering, version=10400):
    return answering("Apple M2", vendors.APPLE, driver=("MoltenVK", vk.VK_DRIVER_ID_MOLTENVK), version=version)


def preserves(code):
    return any(op == Op.EXECUTION_MODE and operands[1:] == PRESERVE_FP32 for op, operands in instructions(code))


def unoptimized_calls(code):
    """The instructions that SPIRV-Cross makes into spvFAdd, spvFSub and spvFMul."""
    precise = Declarations(code).decorations
    arithmetic = (each for each in instructions(code) if each.op in (Op.F_ADD, Op.F_SUB, Op.F_MUL))
    return sum((each.operands[1], Decoration.NO_CONTRACTION) in precise for each in arithmetic)


@pytest.mark.parametrize(
    ("name", "vendor", "kind", "units", "work"),
    [
        ("Apple M1", vendors.APPLE, "INTEGRATED", 8, 2e10),
        ("Apple M4 Pro", vendors.APPLE, "INTEGRATED", 14, 2e10),
        ("Apple M2 Ultra (G14D B1)", vendors.MESA, "INTEGRATED", 48, 2e10),
        ("Intel(R) Arc(tm) A310 Graphics (DG2)", vendors.INTEL, "DISCRETE", 6, 12e10),
        ("Intel(R) Arc(TM) B580 Graphics", vendors.INTEL, "DISCRETE", 20, 40e10),
        ("Intel(R) Arc(tm) Pro A60 Graphics (DG2)", vendors.INTEL, "DISCRETE", 16, 32e10),
        ("NVIDIA RTX A5500", vendors.NVIDIA, "DISCRETE", 32, 64e10),
        ("Turnip Adreno (TM) 750", vendors.QUALCOMM, "INTEGRATED", 8, 5e9),
        ("V3D 7.1.7.0", 0x14E4, "INTEGRATED", 8, 5e9),
    ],
)
def test_compute_units_and_work_of_a_submission(answering, name, vendor, kind, units, work):
    capabilities = answering(name, vendor, kind).capabilities
    assert (capabilities.compute_units, capabilities.limits.submission_work) == (units, work)


def test_mali_reports_its_cores_and_has_half_a_second(answering):
    capabilities = answering(
        "Mali-G610", vendors.ARM, ShaderCoreBuiltinsPropertiesARM={"shaderCoreCount": 4}
    ).capabilities
    assert (capabilities.compute_units, capabilities.limits.submission_work) == (4, 5e9)


def test_old_moltenvk_is_refused(answering, open_on):
    with pytest.raises(vkattn.UnsupportedError, match=r"update MoltenVK to 1\.3\.0"):
        open_on(molten(answering, 10211))
    assert vkattn.to_device([2.0], open_on(molten(answering, 10300))).numpy() == 2


@pytest.mark.parametrize(
    ("vendor", "driver", "offered", "asks"),
    [
        (vendors.AMD, "radv", True, True),
        (vendors.AMD, "Dozen", False, False),
        (vendors.NVIDIA, "NVK", True, True),
        (vendors.NVIDIA, "NVIDIA", True, False),
    ],
)
def test_which_drivers_are_asked_to_keep_infinities(answering, open_on, vendor, driver, offered, asks):
    controls = {"shaderSignedZeroInfNanPreserveFloat32": offered}
    opened = open_on(answering("GPU", vendor, driver=(driver, 0), FloatControlsProperties=controls))
    assert (vkattn.to_device([-np.inf], opened) + 1).numpy() == -np.inf
    [code] = opened.codes
    assert preserves(code) if asks else code == load_module("elementwise").code


def test_only_modules_with_infinities_give_up_fast_math():
    asking = ["portable", "decode", "coopmat.fp16", "merge", "mask_tiles", "elementwise", "staged_softmax"]
    others = ["linear_matvec", "linear_tiled", "linear_coopmat_shared", "norm", "copy", "sample_draw"]
    codes = {name: float_controls.preserve_infinities(load_module(name).code) for name in asking + others}
    assert [name for name, code in codes.items() if preserves(code)] == asking


def test_metal_gets_the_same_bits_with_no_unoptimized_call(device, answering, open_on):
    """The validation layer checks each edited module."""
    metal, (q, k, v) = open_on(molten(answering)), qkv(queries=1, dtype=FP32)
    x = np.float32([0, -0.0, 0.1, -3, 1e30, np.inf, 7])

    def results(on):
        left, right = vkattn.to_device(x, on), vkattn.to_device(x[::-1], on)
        return [
            vkattn.attention(q * 1e4, k, v, device=on),
            vkattn.linear(normal(1, 256), random_weight(on, "Q5_K", 45, 256)[0]),
            vkattn.elementwise(lambda a, b: (a * b - a) / (b + 3))(left, right).numpy(),
        ]

    for got, want in zip(results(metal), results(device), strict=True):
        np.testing.assert_array_equal(got, want)
        assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
    assert unoptimized_calls(load_module("decode").code) and not any(map(unoptimized_calls, metal.codes))


def test_places_of_the_loader_on_macos_and_android(monkeypatch):
    monkeypatch.setenv("VULKAN_SDK", "/sdk")
    monkeypatch.setattr(sys, "platform", "darwin")
    folders = ("/sdk/lib", "/opt/homebrew/lib", "/usr/local/lib")
    assert {Path(folder, "libvulkan.1.dylib") for folder in folders} <= set(map(Path, loader.other_loaders()))
    monkeypatch.setattr(sys, "platform", "android")
    assert "libvulkan.so" in loader.other_loaders()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_loader_that_no_bare_name_finds(device, run_python, tmp_path):
    found = next(word for word in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in word)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libvulkan.so.1").symlink_to(found)
    source = """
        import _cffi_backend

        class OnlyByPath(_cffi_backend.FFI):
            def dlopen(self, name):
                if "/" not in name:
                    raise OSError(name)
                return super().dlopen(name)

        _cffi_backend.FFI = OnlyByPath
        import vkattn
        print(vkattn.to_device([4.0]).numpy(), type(__import__("vulkan").ffi).__name__)
    """
    assert run_python(source, VULKAN_SDK=str(tmp_path)) == "[4.] OnlyByPath\n"
