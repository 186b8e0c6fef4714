"""`Shader`: what users declare, and the names and values that they call it with."""

import gc
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from command_line import toolchain_or_skip
from device_features import has, needs
from user_shaders import SCALE, glsl

import vkattn
from vkattn import InvalidArgumentError, UnsupportedError, to_device
from vkattn.core.launch import launch, specialize

OUT = "layout(binding = 0) buffer Out { float o[]; };\n"


def floats(count, device=None):
    return to_device(np.arange(count, dtype=np.float32), device)


def result_of(shader, count, **arguments):
    out = to_device(np.zeros(count, np.float32))
    shader(1, {"o": out}, **arguments)
    return out.numpy().tolist()


def test_the_example(capsys):
    toolchain_or_skip()
    example = Path(__file__).parents[2] / "examples/custom_shader.py"
    runpy.run_path(str(example))
    assert capsys.readouterr().out == "[-25.0, -0.25, 0.0, 99.0]\n"
    assert len(example.read_text().splitlines()) < 25


def test_it_runs_in_graphs_and_profiles(device):
    shader, x = glsl(SCALE, name="scale"), floats(100)
    assert (shader.bindings, shader.constants, shader.push_constants) == (
        ("values",),
        {"THREADS": 32},
        ("count", "factor"),
    )
    with device.capture() as graph:
        shader(2, bindings={"values": x}, constants={"THREADS": 64}, push={"count": 90, "factor": 2})
    np.testing.assert_array_equal(x.numpy(), np.arange(100))
    graph.replay()
    with device.profile() as profile:
        graph.replay()
        shader((4,), {"values": x}, push={"count": np.int64(100), "factor": np.float32(0.5)})
    np.testing.assert_array_equal(x.numpy(), np.arange(100) * np.where(np.arange(100) < 90, 2, 0.5))
    assert [(record.kernel, record.grid, record.constants) for record in profile.records] == [
        ("scale", (2, 1, 1), {"THREADS": 64}),
        ("scale", (4, 1, 1), {}),
    ]


def test_push_constants_of_every_shape():
    shader = glsl(f"""{OUT}
        struct Tile {{ int rows; vec2 gain; }};
        layout(push_constant) uniform Anything {{
            layout(offset = 4) bool on; ivec3 size; float list[2]; mat2x3 m; layout(row_major) mat2x3 r; Tile tile;
        }};
        void main() {{
            o[0] = float(on); o[1] = size.z; o[2] = list[1]; o[3] = m[1][0]; o[4] = m[0][2];
            o[5] = r[1][0]; o[6] = r[0][2]; o[7] = tile.rows; o[8] = tile.gain.y;
        }}""")
    matrix = np.arange(6).reshape(2, 3)
    push = dict(on=True, size=(1, 2, -3), list=[4, 5.5], m=matrix, r=matrix + 10, tile={"rows": -7, "gain": (8, 9)})
    assert result_of(shader, 9, push=push) == [1, -3, 5.5, 3, 2, 13, 12, -7, 9]
    for wrong, message in [
        ({"size": (1, 2)}, "push lacks size[2], but in shader, size is size[0] to size[2]"),
        ({"size": 1}, "push gives size, but"),
        ({"m": matrix.T}, "m is m[0][0] to m[1][2]"),
        ({"on": [1]}, "on is one number"),
        ({"size": (1, 2, 3.0)}, "size[2] is 3.0, but its type is int"),
        ({"tile": {"rows": 1}}, "push lacks tile.gain[0]"),
    ]:
        with pytest.raises(InvalidArgumentError, match=re.escape(message)):
            result_of(shader, 9, push=push | wrong)


def test_a_constant_cannot_enlarge_the_push_constants():
    shader = glsl(f"""{OUT} layout(constant_id = 0) const int N = 2; layout(push_constant) uniform P {{ float a[N]; }};
        void main() {{ o[0] = a[N - 1]; }}""")
    assert result_of(shader, 1, push={"a": (1, 2)}) == [2]
    with pytest.raises(UnsupportedError, match="enlarge the push constants"):
        result_of(shader, 1, constants={"N": 3}, push={"a": (1, 2)})


def test_constants_of_64_bits(device):
    shader = glsl(f"""#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
        {OUT}
        layout(constant_id = 0) const int SMALL = 0;
        layout(constant_id = 1) const int64_t LARGE = 0;
        layout(push_constant) uniform P {{ int small; double tiny; uint64_t large; }} p;
        void main() {{
            o[0] = float(LARGE >> 40) + SMALL; o[1] = float(p.large >> 60); o[2] = float(p.tiny * 1e100lf);
        }}""")
    arguments = dict(constants={"SMALL": 1, "LARGE": -(5 << 40)}, push={"small": 0, "tiny": 2e-100, "large": 9 << 60})
    if has(device, "int64_arithmetic", "fp64_arithmetic"):
        assert result_of(shader, 3, **arguments) == [-4, 9, 2]
    else:
        with pytest.raises(UnsupportedError, match="needs .*64_arithmetic"):
            result_of(shader, 3, **arguments)


def test_a_feature_that_the_device_lacks_is_named(device, make_device):
    shader = glsl(f"""#extension GL_KHR_shader_subgroup_ballot : require
        {OUT} void main() {{ o[0] = subgroupBroadcastFirst(o[1]); }}""")
    with pytest.raises(UnsupportedError, match="needs subgroup_ballot"):
        shader(1, {"o": floats(2, make_device(without="subgroup_ballot"))})
    if has(device, "subgroup_ballot"):
        shader(1, {"o": (x := floats(2))})
        assert x.numpy().tolist() == [1, 1]


def test_cooperative_matrices(device):
    """The plain loads are for the validation layer, which reports a hazard on a buffer that only matrices touch."""
    needs(device, "cooperative_matrix")
    m, n = device.capabilities.matrix_shapes[0].m, device.capabilities.matrix_shapes[0].n
    body = f"""#extension GL_KHR_cooperative_matrix : require
        #extension GL_KHR_memory_scope_semantics : require
        layout(local_size_x_id = 0) in; layout(binding = 1) buffer X {{ float x[]; }}; {OUT}
        void main() {{
            coopmat<float, gl_ScopeSubgroup, {m}, {n}, gl_MatrixUseAccumulator> tile;
            if (isnan(x[0] + o[0])) return;
            coopMatLoad(tile, x, 0, {n}, gl_CooperativeMatrixLayoutRowMajor);
            coopMatStore(tile * 2.0, o, 0, {n}, gl_CooperativeMatrixLayoutRowMajor);
        }}"""
    rows, transposed = floats(n).broadcast_to((m, n)), floats(m * n).view((m, n), (1, m))
    threads = {"local_size_x": device.capabilities.subgroup_size}
    glsl(body, target_env="vulkan1.3")(1, {"x": rows, "o": transposed}, threads)
    np.testing.assert_array_equal(transposed.numpy(), 2 * rows.numpy())


def test_numbers_may_have_gaps_and_bindings_any_set():
    shader = glsl("""
        layout(constant_id = 7) const float GAIN = 2;
        layout(constant_id = 1900) const bool NEGATE = false;
        layout(constant_id = 12) const int UNUSED = 3;
        layout(set = 2, binding = 3) uniform Settings { float bias; vec4 more; } settings;
        layout(binding = 3) buffer Input { float x[]; };
        layout(binding = 900) buffer Out { float o[]; };
        layout(binding = 1) buffer Spare { float spare[]; };
        layout(binding = 2) uniform samplerCube spare_cubes[4];
        void main() { o[0] = (NEGATE ? -GAIN : GAIN) * x[3] + settings.bias + settings.more.y; }""")
    bindings = {"x": floats(4), "o": (out := floats(1)), "settings": floats(8)}
    shader(1, bindings, {"NEGATE": True, "UNUSED": 0})
    assert out.numpy() == -6 + 5
    shader(1, bindings | {"spare": floats(1), "spare_cubes": None}, {"GAIN": 10})
    assert out.numpy() == 30 + 5
    with pytest.raises(InvalidArgumentError, match="settings has 28 bytes, but the shader declares 32"):
        shader(1, bindings | {"settings": floats(7)})


def test_a_binding_answers_to_its_instance_block_and_member_names():
    shader = glsl("""
        layout(binding = 0) buffer Left { float data[]; } left;
        layout(binding = 1) buffer Right { float total; float data[]; } right;
        void main() { right.total += left.data[1]; }""")
    x, total = floats(2), floats(1)
    for first, second in [("left", "right"), ("Left", "Right"), ("binding_0", "total")]:
        shader(1, {first: x, second: total})
    assert total.numpy() == 3
    with pytest.raises(InvalidArgumentError, match="data could mean the bindings left and right"):
        shader(1, {"data": x, "right": total})
    with pytest.raises(InvalidArgumentError, match="right is given twice, once as total"):
        shader(1, {"left": x, "right": total, "total": total})


@pytest.mark.parametrize(
    ("declaration", "constants", "size"),
    [
        ("layout(local_size_x_id = 4) in;", {"local_size_x": 6}, 6),
        ("layout(local_size_x = 5, local_size_x_id = 4) in;", {}, 5),
        ("layout(local_size_x_id = 4) in; layout(constant_id = 4) const int THREADS = 7;", {}, 7),
        ("layout(local_size_x_id = 4) in; layout(constant_id = 4) const uint THREADS = 7;", {"THREADS": 3}, 3),
        ("layout(local_size_x_id = 4) in; layout(constant_id = 4) const uint THREADS = 7;", {"local_size_x": 2}, 2),
    ],
)
def test_the_workgroup_size(declaration, constants, size):
    shader = glsl(f"{declaration} {OUT} void main() {{ o[gl_LocalInvocationIndex] = gl_WorkGroupSize.x; }}")
    assert result_of(shader, 8, constants=constants) == [size] * size + [0] * (8 - size)


def test_a_size_may_be_pushed_or_fixed():
    shader = glsl(f"""#include "common.glsl"
        {OUT} layout(constant_id = 0) const int M = 0; layout(push_constant) uniform P {{ int M; }} p;
        void main() {{ o[0] = psc(M); }}""")
    assert [result_of(shader, 1, constants={"M": fixed}, push={"M": 4}) for fixed in (0, 9)] == [[4], [9]]


def test_a_push_constant_called_offset_is_the_users_own():
    shader = glsl(f"{OUT} layout(push_constant) uniform P {{ uint o_offset; }}; void main() {{ o[o_offset] = 1; }}")
    assert result_of(shader, 3, push={"o_offset": 2}) == [0, 0, 1]
    with pytest.raises(InvalidArgumentError, match="push lacks o_offset"):
        result_of(shader, 3)


def test_the_sign_of_a_constant_zero_counts():
    shader = glsl(
        f"{OUT} layout(constant_id = 0) const float Z = 1; void main() {{ o[0] = floatBitsToUint(Z) >> 31; }}"
    )
    assert [result_of(shader, 1, constants={"Z": zero}) for zero in (0.0, -0.0)] == [[0], [1]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bindings": {}}, InvalidArgumentError, "bindings lacks values"),
        ({"bindings": {"values": None}}, InvalidArgumentError, "bindings lacks values"),
        ({"bindings": {"value": None}}, InvalidArgumentError, "no binding value; it has values"),
        ({"bindings": {"values": np.zeros(4, np.float32)}}, InvalidArgumentError, "values is ndarray; pass a Tensor"),
        ({"bindings": [1]}, InvalidArgumentError, "bindings is list"),
        ({"bindings": {0: None}}, InvalidArgumentError, "the key 0; pass a name"),
        ({"constants": {"THREAD": 1}}, InvalidArgumentError, "no constant THREAD; it has THREADS"),
        ({"constants": {"THREADS": 64.0}}, InvalidArgumentError, "THREADS is 64.0, but its type is uint"),
        ({"constants": {"THREADS": True}}, InvalidArgumentError, "pass an integer"),
        ({"constants": {"THREADS": -1}}, InvalidArgumentError, "out of range"),
        ({"constants": {"THREADS": 0}}, InvalidArgumentError, "a workgroup of (0, 1, 1)"),
        ({"constants": {"THREADS": 1, "local_size_x": 2}}, InvalidArgumentError, "two values"),
        ({"constants": {"THREADS": 1 << 20}}, UnsupportedError, "invocations in a workgroup"),
        ({"push": {"count": 4}}, InvalidArgumentError, "push lacks factor"),
        ({"push": {"count": 4, "factor": 1, "size": 1}}, InvalidArgumentError, "no push constant size"),
        ({"push": {"count": 4.0, "factor": 1}}, InvalidArgumentError, "count is 4.0"),
        ({"push": {"count": 2**32, "factor": 1}}, InvalidArgumentError, "out of range"),
        ({"push": {"count": 4, "factor": 1e39}}, InvalidArgumentError, "out of range"),
        ({"push": {"count": 4, "factor": 10**400}}, InvalidArgumentError, "out of range"),
        ({"push": {"count": 4, "factor": "2"}}, InvalidArgumentError, "pass a number"),
        ({"groups": -1}, InvalidArgumentError, "groups is -1"),
        ({"groups": 1.0}, InvalidArgumentError, "groups is 1.0"),
        ({"groups": (1, 1, 1, 1)}, InvalidArgumentError, "one to three"),
        ({"groups": (1, 2**32)}, UnsupportedError, "workgroups along an axis"),
        ({"device": 0.5}, InvalidArgumentError, "device is 0.5"),
    ],
)
def test_a_wrong_call_raises_before_anything_runs(device, change, error, message):
    strided = floats(8).view((4,), (2,))
    call = {"groups": 1, "bindings": {"values": strided}, "push": {"count": 4, "factor": 2.0}}
    with device.profile() as profile, pytest.raises(error, match=re.escape(message)):
        glsl(SCALE)(**call | change)
    assert profile.records == []


def test_no_groups_run_nothing(device):
    with device.profile() as profile:
        glsl(SCALE)((3, 0), {"values": floats(4)}, push={"count": 4, "factor": 2})
    assert profile.records == []


def test_a_tensor_on_another_device_is_refused(device, make_device):
    with pytest.raises(InvalidArgumentError, match="values is on another Device"):
        glsl(SCALE)(1, {"values": floats(4, make_device())}, push={"count": 4, "factor": 2}, device=device)


def test_the_devices_limits_are_checked(make_device):
    shader = glsl(f"""{OUT} layout(constant_id = 0) const int N = 4; shared float tile[N];
        layout(push_constant) uniform P {{ vec4 a, b; }}; void main() {{ o[0] = tile[1] + b.x; }}""")
    push = {"a": [0] * 4, "b": [0] * 4}
    with pytest.raises(UnsupportedError, match="bytes of shared memory"):
        shader(1, {"o": floats(1)}, {"N": 1 << 20}, push)
    for count in (0, -1):
        with pytest.raises(InvalidArgumentError, match="an array with no elements"):
            shader(1, {"o": floats(1)}, {"N": count}, push)
    with pytest.raises(UnsupportedError, match="32 bytes of push constants"):
        shader(1, {"o": floats(1, make_device(limits={"push_bytes": 16}))}, push=push)
    with pytest.raises(UnsupportedError, match="binds at most 1,024"):
        shader(1, {"o": floats(257, make_device(limits={"buffer_range": 1024}))}, push=push)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("layout(binding = 1) buffer B { float x; } b[2]; void main() { o[0] = b[1].x; }", "b is an array of descr"),
        ("layout(binding = 1) uniform samplerCube c; void main() { o[0] = textureSize(c, 0).x; }", "cube"),
        ("layout(binding = 1, rgba8) uniform image2D c; void main() { o[0] = imageSize(c).x; }", "texel format"),
        (
            "layout(binding = 1) uniform sampler s; layout(binding = 2) uniform texture2D t;"
            "void main() { o[0] = textureLod(sampler2D(t, s), vec2(0), 0).x; }",
            "s is a sampler apart from its texture",
        ),
        ("#extension GL_EXT_shader_atomic_float : require\nvoid main() { atomicAdd(o[0], 1.0); }", "AtomicFloat32Add"),
        (
            "#extension GL_EXT_null_initializer : require\nshared float s = {}; void main() { o[0] = s; }",
            "initializers",
        ),
    ],
)
def test_what_cannot_run_is_named(body, message):
    with pytest.raises(UnsupportedError, match=message):
        glsl(OUT + body)


def test_shaders_with_one_name_keep_apart_and_equal_ones_share(device):
    def filling(value):
        return glsl(f"{OUT} void main() {{ o[0] = {value}; }}", name="copy")  # a bundled shader's name too

    assert [result_of(filling(value), 1) for value in (1, 2)] == [[1], [2]]
    filling(1)(1, {"o": (x := floats(1))})
    compiled = device.statistics().pipelines_compiled
    filling(1)(1, {"o": x})
    assert device.statistics().pipelines_compiled == compiled


@pytest.mark.once
@pytest.mark.kompute
def test_pipelines_of_dropped_shaders_do_not_pile_up(make_device, monkeypatch):
    monkeypatch.setattr("vkattn.runtime.vulkan.pipelines.KEPT_PIPELINES", 4)
    monkeypatch.setattr("vkattn.runtime.kompute.pipelines.CACHED_ALGORITHMS", 4)
    device = make_device()
    x, counts = floats(1, device), []
    for index in range(16):
        glsl(f"{OUT} void main() {{ o[0] = 3; }}", name=f"shader {index}")(1, {"o": x})
        gc.collect()
        device.synchronize()
        counts.append(sum(device.statistics().handles.values()))
    assert max(counts[8:]) <= max(counts[:8])


def test_bundled_shaders_are_checked_by_name_too(device):
    kernel, x = specialize("copy", {}), floats(4)
    with pytest.raises(InvalidArgumentError, match="copy has no binding reslut; it has result, array0"):
        launch(device, kernel, (1, 1, 1), {"reslut": x}, {}, loops=0, work=1)
    with pytest.raises(InvalidArgumentError, match="push lacks .*, which copy declares"):
        launch(device, kernel, (1, 1, 1), {"result": x}, {}, loops=0, work=1)


def test_it_is_not_made_from_a_string():
    with pytest.raises(InvalidArgumentError, match="from_glsl"):
        vkattn.Shader("#version 450")
