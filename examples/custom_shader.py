"""Runs a shader of your own on a Tensor. It needs glslc."""

import numpy as np

import vkattn

leaky_relu = vkattn.Shader.from_glsl("""#version 450
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 128;
layout(push_constant) uniform Parameters { uint count; float slope; };
layout(binding = 0) buffer Values { float values[]; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count && values[i] < 0) values[i] *= slope;
}
""")

x = vkattn.to_device(np.arange(-100, 100, dtype=np.float32))
leaky_relu(-(-200 // 64), bindings={"values": x}, constants={"THREADS": 64}, push={"count": 200, "slope": 0.25})
print(x.numpy()[[0, 99, 100, 199]].tolist())
