"""`Shader` on views, on each dtype, and on images."""

import ml_dtypes
import numpy as np
import pytest
from device_features import has, needs
from user_shaders import glsl

import vkattn
from vkattn import InvalidArgumentError, UnsupportedError, to_device

# No `readonly`, and each element's result depends on its index and on the length.
ADD_INDEX = """
layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < y.length() && i != 1) y[i] = x[i] + i + 1000 * x.length();
}
"""
# Shape, strides and offset, in a buffer of 256 elements.
VIEWS = {
    "whole": ((256,), (1,), 0),
    "head": ((5,), (1,), 0),
    "aligned": ((3, 7), (7, 1), 64),
    "unaligned": ((3, 7), (7, 1), 3),
    "strided": ((4, 5), (30, 2), 1),
    "transposed": ((6, 4), (1, 6), 0),
    "scalar": ((), (), 9),
    "five axes": ((2, 3, 2, 2, 2), (1, 3, 100, 11, 40), 2),
    "reversed": ((3, 7), (-7, -1), 84),
    "rows reversed": ((2, 8), (-8, 1), 64),
}


def views_of(array, layout, device=None):
    """The tensor of `array`, a view of it, and the same view of `array`."""
    shape, strides, offset = layout
    tensor = to_device(array, device)
    mirror = np.lib.stride_tricks.as_strided(array[offset:], shape, [step * array.itemsize for step in strides])
    return tensor, tensor.view(shape, strides, offset), mirror


def add_index(x, y):
    want = x + np.arange(x.size).reshape(x.shape) + 1000 * x.size
    np.copyto(y, want, where=np.arange(x.size).reshape(x.shape) != 1)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_read_and_written_in_c_order(device, view, in_graph):
    inputs, outputs = np.arange(512, dtype=np.float32).reshape(2, 256)
    (_, x, x_mirror), (whole, y, y_mirror) = (views_of(array, VIEWS[view]) for array in (inputs, outputs))
    if in_graph:
        with device.capture() as graph:
            glsl(ADD_INDEX)(4, {"x": x, "y": y})
        graph.replay()
    else:
        glsl(ADD_INDEX)(4, {"x": x, "y": y})
    add_index(x_mirror, y_mirror)
    np.testing.assert_array_equal(whole.numpy(), outputs)


@pytest.mark.parametrize(
    ("x", "y", "dispatches"), [("aligned", "aligned", 1), ("unaligned", "aligned", 2), ("aligned", "unaligned", 3)]
)
def test_only_what_must_be_is_copied(device, x, y, dispatches):
    x, y = (views_of(np.zeros(256, np.float32), VIEWS[name])[1] for name in (x, y))
    with device.profile() as profile:
        glsl(ADD_INDEX)(1, {"x": x, "y": y})
    assert len(profile.records) == dispatches


def test_a_broadcast_view_is_read_but_not_written():
    row, out = to_device(np.float32([5, 6])).broadcast_to((2, 2)), to_device(np.zeros(4, np.float32))
    glsl(ADD_INDEX)(1, {"x": row, "y": out})
    assert out.numpy().tolist() == [4005, 0, 4007, 4009]
    with pytest.raises(InvalidArgumentError, match="writes y, which is broadcast"):
        glsl(ADD_INDEX)(1, {"x": out, "y": row})


def test_an_empty_tensor_has_no_length():
    shader = glsl("""layout(binding = 0) buffer X { float x[]; }; layout(binding = 1) buffer N { int n; uint rest[]; };
        void main() { n = x.length(); rest[0] = rest.length(); }""")
    out = to_device(np.full(4, -1, np.int32))
    shader(1, {"x": to_device(np.zeros((0, 3), np.float32)), "n": out})
    assert out.numpy().tolist() == [0, 3, -1, -1]


def test_views_of_one_tensor():
    shader = glsl("""layout(binding = 0) buffer A { float a[]; }; layout(binding = 1) buffer B { float b[]; };
        void main() { a[0] = -1; b[1] = -2; }""")

    def after(first, second):
        whole = to_device(np.zeros(6, np.float32))
        shader(1, {"a": whole.view(*first), "b": whole.view(*second)})
        return whole.numpy().tolist()

    even, odd = ((3,), (2,), 0), ((3,), (2,), 1)
    assert after(even, odd) == [-1, 0, 0, -2, 0, 0]
    assert after(odd, odd) == [0, -1, 0, -2, 0, 0]
    with pytest.raises(InvalidArgumentError, match="writes a and b, which overlap"):
        after(even, ((6,), (1,), 0))


@pytest.mark.parametrize("dtype", [np.float16, np.bool_, np.float32])
@pytest.mark.parametrize("layout", [((5,), (1,), 0), ((5,), (1,), 64), ((2, 3), (7, 2), 1)])
def test_whole_words_and_vectors_harm_no_neighbour(dtype, layout):
    shader = glsl("""layout(local_size_x = 8) in; layout(binding = 0) buffer V { uvec4 v[]; };
        void main() { if (gl_LocalInvocationIndex < v.length()) v[gl_LocalInvocationIndex] = uvec4(0); }""")
    array = np.ones(256, dtype)
    whole, view, mirror = views_of(array, layout)
    shader(1, {"v": view})
    mirror[...] = 0
    np.testing.assert_array_equal(whole.numpy(), array)


@pytest.mark.parametrize(
    "write",
    ["v[0] += 1;", "atomicAdd(v[0], 1);", "bump(v[0]);", "nested();", "frexp(4.0 / 3 * (1 << r[0]), v[0]);"],
)
def test_every_way_to_write_is_seen(write):
    """A write that was missed would not be copied back, and would get no barrier."""
    shader = glsl(f"""layout(binding = 0) buffer V {{ int v[]; }}; layout(binding = 0) readonly buffer R {{ int r[]; }};
        void bump(inout int value) {{ value++; }}
        void nested() {{ v[0] = r[0] + 1; }}
        void main() {{ {write} }}""")
    whole = to_device(np.zeros(4, np.int32))
    for view in (whole, whole, whole.view((2,), (2,))):
        shader(1, {"v": view})
    assert whole.numpy()[0] == 3


@pytest.mark.parametrize(
    ("element", "accepted"),
    [("float", "float32"), ("vec4", "float32"), ("int", "int32"), ("uint", "float32 float16 bfloat16 int32 bool")],
)
def test_the_dtype_must_agree_with_the_declaration(element, accepted):
    shader = glsl(f"layout(binding = 0) buffer V {{ {element} v[]; }}; void main() {{ v[0] = v[1]; }}")
    for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.bool_)):
        tensor = to_device(np.ones(32, dtype))
        if dtype.name in accepted.split():
            shader(1, {"v": tensor})
        else:
            with pytest.raises(InvalidArgumentError, match=f"v is {dtype.name}, but the shader declares"):
                shader(1, {"v": tensor})


MIRROR = """
#include "access.glsl"
layout(local_size_x = 4, local_size_y = 4) in;
layout(push_constant) uniform P { ivec2 size; } p;
INPUT{pack}(0, x);
OUTPUT{pack}(1, y);
void main() {
    ivec3 at = ivec3(gl_GlobalInvocationID);
    if (at.x >= p.size.x || at.y >= p.size.y - 1) return;
    store{pack}(y, at, p.size, 2 * load{pack}(x, ivec3(p.size.x - 1 - at.x, at.yz), p.size) + at.z);
}
"""


def mirrored(x):
    """The last row is left as it was."""
    want = 2 * x[:, :, ::-1] + np.arange(3, dtype=x.dtype).reshape(3, 1, 1, 1)
    want[:, -1] = -1
    return want


@pytest.fixture(params=["samplers", "no samplers"])
def image_device(request, device, make_device):
    needs(device, "storage_images")
    return device if request.param == "samplers" else make_device(without="sampled_images")


def image_arrays(pack, dtype):
    x = np.random.default_rng(0).integers(-99, 99, (3, 5, 7, pack)).astype(dtype)
    return x, np.full_like(x, -1)


@pytest.mark.parametrize(
    ("pack", "precision", "dtype"),
    [(1, "fp32", np.float32), (4, "fp32", np.float32), (4, "fp16_packed", np.float16), (1, "fp16", np.float16)],
)
def test_one_source_runs_on_buffers_and_on_images(image_device, pack, precision, dtype):
    x, before = image_arrays(pack, dtype)
    source, push = MIRROR.replace("{pack}", str(pack)), {"size": (7, 5)}
    shaders = [glsl(source, precision=precision, images=True)]
    if precision != "fp16" or has(image_device, "fp16_storage"):
        shaders.append(glsl(source, precision=precision))
    for shader in shaders:
        y = to_device(before, image_device)
        shader((2, 2, 3), {"x": to_device(x, image_device), "y": y}, push=push)
        np.testing.assert_array_equal(y.numpy(), mirrored(x))

    images = {name: vkattn.Image(to_device(array, image_device)) for name, array in (("x", x), ("y", before))}
    with image_device.profile() as profile:
        shaders[0]((2, 2, 3), images, push=push)
    assert len(profile.records) == 1
    np.testing.assert_array_equal(images["y"].numpy(), mirrored(x))


def test_views_go_through_images_in_a_graph(image_device):
    x, before = image_arrays(4, np.float32)
    stored = [to_device(array.transpose(3, 2, 1, 0), image_device) for array in (np.zeros_like(x), before)]
    bindings = {name: tensor.permute(3, 2, 1, 0) for name, tensor in zip("xy", stored, strict=True)}
    with image_device.capture() as graph:
        glsl(MIRROR.replace("{pack}", "4"), images=True)((2, 2, 3), bindings, push={"size": (7, 5)})
    to_device(x.transpose(3, 2, 1, 0), out=stored[0])
    graph.replay()
    np.testing.assert_array_equal(bindings["y"].numpy(), mirrored(x))


def test_plain_samplers_images_and_texel_buffers(device):
    shader = glsl("""
        layout(binding = 0) uniform sampler2D picture;
        layout(binding = 1) uniform samplerBuffer gains;
        layout(binding = 2, r32ui) uniform uimage2D counts;
        layout(binding = 3, rgba16f) writeonly uniform imageBuffer result;
        void main() {
            imageStore(result, 1, textureLod(picture, vec2(0.9, 0.1), 0) * texelFetch(gains, 2).x);
            imageAtomicAdd(counts, ivec2(1, 0), 5);
        }""")
    picture = np.arange(24, dtype=np.float16).reshape(1, 2, 3, 4)
    arrays = dict(picture=picture, gains=np.float32([[1], [2], [3]]), counts=np.ones((1, 1, 2, 1), np.int32))
    bindings = {name: to_device(array) for name, array in (arrays | {"result": np.zeros((2, 4), np.float16)}).items()}
    if not has(device, "sampled_images"):
        with pytest.raises(UnsupportedError, match="sampled_images"):
            shader(1, bindings)
        return
    shader(1, bindings)
    assert bindings["result"].numpy().tolist() == [[0] * 4, [24, 27, 30, 33]]
    assert bindings["counts"].numpy().ravel().tolist() == [1, 6]


def test_what_does_not_fit_an_image_is_refused(image_device, make_device):
    def zeros(shape, dtype=np.float32, device=image_device):
        return to_device(np.zeros(shape, dtype), device)

    source, good = MIRROR.replace("{pack}", "4"), zeros((1, 2, 2, 4))
    for y, message in [
        (zeros((2, 2, 4)), r"y has shape \(2, 2, 4\); an image is"),
        (zeros((1, 2, 2, 1)), "last axis of 1, but its texels have 4"),
        (zeros((1, 2, 2, 4), np.float16), "y is float16, but the shader declares 32-bit float texels"),
        (vkattn.Image(zeros((1, 2, 2, 4), device=make_device())), "y is on another Device"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            glsl(source, images=True)(1, {"x": good, "y": y}, push={"size": (2, 2)}, device=image_device)
    with pytest.raises(InvalidArgumentError, match="y is an Image, but the shader declares a buffer"):
        glsl(source)(1, {"x": good, "y": vkattn.Image(good)}, push={"size": (2, 2)})


def test_a_device_without_images_says_so(make_device):
    x = to_device(np.zeros((1, 2, 2, 4), np.float32), make_device(without=("sampled_images", "storage_images")))
    with pytest.raises(UnsupportedError, match="needs storage_images"):
        glsl(MIRROR.replace("{pack}", "4"), images=True)(1, {"x": x, "y": x}, push={"size": (2, 2)})
    with pytest.raises(UnsupportedError, match="an Image needs storage_images"):
        vkattn.Image(x)
