"""Shaders as users write them, and the tools that users make SPIR-V with."""

import shutil
import subprocess

import pytest
from command_line import toolchain_or_skip

import vkattn

HEAD = "#version 450\n"
SCALE = """
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 32;
layout(push_constant) uniform Parameters { uint count; float factor; } parameters;
layout(binding = 0) buffer Values { float values[]; };
void main() {
    if (gl_GlobalInvocationID.x < parameters.count) values[gl_GlobalInvocationID.x] *= parameters.factor;
}
"""


def glsl(body, **options):
    toolchain_or_skip()
    return vkattn.Shader.from_glsl(HEAD + body, **options)


def tool(name, *arguments, text=""):
    command = [shutil.which(name) or pytest.skip(f"needs {name}"), *map(str, arguments)]
    subprocess.run(command, input=text, text=True, check=True)


def spirv_file(path, body, *flags, stage="compute"):
    tool("glslc", f"-fshader-stage={stage}", *flags, "-", "-o", path, text=HEAD + body)
    return path
