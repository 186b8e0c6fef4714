"""What reflection reads out of optimized SPIR-V."""

import pytest
from command_line import toolchain_or_skip

from vkattn import ShaderCompileError
from vkattn.compiler.build import build
from vkattn.compiler.library import SHADER_DIR, load_module
from vkattn.compiler.module import Binding, PushConstant, SpecConstant
from vkattn.compiler.reflection import reflect
from vkattn.compiler.variant import Variant

pytestmark = pytest.mark.once

OUTPUT = "layout(binding = 0) writeonly buffer Out { float o[]; };\n"


@pytest.fixture
def module_of(tmp_path):
    def compiled(body, baked=None, **options):
        source = tmp_path / "shader.comp"
        source.write_text("#version 450\n" + body)
        variant = Variant("shader", str(source), **options)
        return reflect("shader", build(toolchain_or_skip(), variant, SHADER_DIR, baked=baked))

    return compiled


def test_bindings_of_every_kind_survive_unused(module_of):
    module = module_of("""
        layout(binding = 0) readonly buffer Quads { uvec4 q_quads[]; };
        layout(binding = 0) readonly buffer Words { uint q[]; };
        layout(binding = 1) readonly buffer Before { uint o[]; };
        layout(binding = 1) buffer After { vec4 o_quads[]; };
        layout(binding = 2) uniform sampler3D sampled;
        layout(binding = 3, r32f) writeonly uniform image3D stored;
        layout(binding = 4, r32f) readonly uniform image2D loaded;
        layout(binding = 5) uniform usamplerBuffer texels_in;
        layout(binding = 6, rgba16f) writeonly uniform imageBuffer texels_out;
        layout(set = 1, binding = 0) uniform Settings { float gain; } settings;
        void main() {}
    """)
    assert module.bindings == (
        Binding("q", 0, "buffer", False),
        Binding("o", 1, "buffer", True),
        Binding("sampled", 2, "sampled_image", False),
        Binding("stored", 3, "storage_image", True),
        Binding("loaded", 4, "storage_image", False),
        Binding("texels_in", 5, "uniform_texel_buffer", False),
        Binding("texels_out", 6, "storage_texel_buffer", True),
        Binding("settings", 0, "uniform_buffer", False, set=1),
    )
    assert module.features == {"sampled_images", "storage_images", "texel_buffers"}


@pytest.mark.parametrize("options", [{}, {"target": "vulkan1.3"}, {"optimize": False}])
def test_constants_survive_unused(module_of, options):
    body = """
        layout(constant_id = 0) const int shift = -3;
        layout(constant_id = 1) const bool masked = true;
        layout(constant_id = 2) const float gain = 0.5;
        layout(local_size_x_id = 3, local_size_y = 2) in;
        void main() {}
    """
    module = module_of(body, **options)
    assert list(module.constants.values()) == [
        SpecConstant("shift", 0, "int", -3),
        SpecConstant("masked", 1, "bool", True),
        SpecConstant("gain", 2, "float", 0.5),
        SpecConstant("local_size_x", 3, "uint", 1),
    ]
    assert module.workgroup_size({}) == (1, 2, 1)
    assert module.workgroup_size({"local_size_x": 48}) == (48, 2, 1)


def test_a_workgroup_size_may_share_a_constants_id(module_of):
    body = "layout(constant_id = 0) const uint WIDTH = 64; layout(local_size_x_id = 0) in; void main() {}"
    module = module_of(body)
    assert list(module.constants) == ["WIDTH"]
    assert module.workgroup_size({}) == (64, 1, 1)
    assert module.workgroup_size({"WIDTH": 32}) == (32, 1, 1)
    assert module_of(body, baked={"WIDTH": "16"}).workgroup_size({}) == (16, 1, 1)


def test_push_constants_are_flattened_to_scalars(module_of):
    push = "layout(push_constant) uniform P { int n; uvec2 size; float gains[2]; } p;"
    assert module_of(OUTPUT + push + "void main() { o[0] = p.n; }").push_constants == (
        PushConstant("n", 0, "int"),
        PushConstant("size[0]", 8, "uint"),
        PushConstant("size[1]", 12, "uint"),
        PushConstant("gains[0]", 16, "float"),
        PushConstant("gains[1]", 20, "float"),
    )


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        ("(U + 3) / 4 * 4 - U % 3", 11),
        ("U > 8 && !FLAG ? U << 2 : U >> 1", 40),
        ("((U | 5) ^ 2) & ~1u", 12),
        ("10 + I / 2", 7),
        ("10 + (I >> 1)", 6),
        ("I < 0 || FLAG ? -I : 1", 7),
        ("uint(I) > U ? 2 : 3", 2),
        ("(0u - U) / 0x10000000u", 15),
        ("(U == 10 ? 0 : 100 / (U - 10)) + 1", 1),
        ("gl_WorkGroupSize.x * gl_WorkGroupSize.y", 10),
    ],
)
def test_shared_memory_follows_the_constants(module_of, length, expected):
    body = f"""{OUTPUT}
        layout(constant_id = 0) const uint U = 1;
        layout(constant_id = 1) const int I = 2;
        layout(constant_id = 2) const bool FLAG = true;
        layout(local_size_x_id = 3, local_size_y = 2) in;
        shared float tile[({length}) + 1];
        void main() {{ o[0] = tile[gl_LocalInvocationIndex]; }}
    """
    values = {"U": 10, "I": -7, "FLAG": False, "local_size_x": 5}
    assert module_of(body).shared_bytes(values) == 4 * (expected + 1)
    baked = module_of(body, baked={name: str(value) for name, value in values.items()})
    assert baked.shared_bytes({}) == 4 * (expected + 1)


@pytest.mark.parametrize(
    ("element", "first", "size"),
    [("vec3", ".x", 16), ("f16vec2", ".x", 4), ("mat2x3", "[0].x", 32), ("Pair", ".low", 16), ("bool", "", 4)],
)
def test_shared_memory_is_padded_as_std430(module_of, element, first, size):
    module = module_of(f"""
        #extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
        {OUTPUT}
        struct Pair {{ float low; vec2 high; }};
        shared {element} tile[3][5];
        void main() {{ o[0] = float(tile[1][gl_LocalInvocationIndex]{first}); }}
    """)
    assert module.shared_bytes({}) == 15 * size


@pytest.mark.parametrize(
    ("extension", "code", "features"),
    [
        ("GL_EXT_control_flow_attributes", "void main() { o[0] = unpackHalf2x16(1).x; }", set()),
        (
            "GL_EXT_shader_16bit_storage",
            "layout(binding = 1) buffer H { float16_t h[]; }; void main() { o[0] = float(h[0]); }",
            {"fp16_storage"},
        ),
        (
            "GL_KHR_shader_subgroup_arithmetic",
            "void main() { o[0] = subgroupAdd(1.0); }",
            {"subgroup_basic", "subgroup_arithmetic"},
        ),
    ],
)
def test_features_come_from_capabilities(module_of, extension, code, features):
    assert module_of(f"#extension {extension} : require\n{OUTPUT}{code}").features == features


def test_matrix_features():
    assert {"cooperative_matrix", "fp16_arithmetic"} <= load_module("coopmat.fp16").features
    assert "bf16_matrix" in load_module("coopmat.bf16").features - load_module("coopmat.fp16").features


@pytest.mark.parametrize("length", [0, 22, 24])
def test_a_truncated_module_is_refused(length):
    with pytest.raises(ShaderCompileError, match="compile it again"):
        reflect("copy", load_module("copy").code[:length])
