"""Valid SPIR-V passes the checks for damage, and is still valid once it is rewritten."""

import pytest
from command_line import toolchain_or_skip
from user_shaders import spirv_file

from vkattn.cli.shader_selection import all_variants
from vkattn.compiler.library import load_module
from vkattn.compiler.user_module import UserModule

pytestmark = pytest.mark.once

MANY_INSTRUCTIONS = """
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_clustered : require
#extension GL_KHR_shader_subgroup_quad : require
#extension GL_KHR_shader_subgroup_shuffle_relative : require
#extension GL_KHR_shader_subgroup_vote : require
#extension GL_KHR_memory_scope_semantics : require
struct Pair { mat3 m; bvec2 flags; };
layout(constant_id = 9) const int N = 3;
layout(binding = 5) uniform Settings { Pair pair; vec4 v; };
layout(binding = 2) buffer Data { uint u; int i; float f[]; };
layout(binding = 2) buffer Other { uvec4 quads[]; };
layout(set = 1, binding = 2) uniform sampler2D picture;
layout(binding = 7, r32ui) uniform uimage3D volume;
shared uint counter[N];
float twice(in Pair p, out float x) {
    x = determinant(transpose(p.m) * inverse(p.m) * 2);
    return any(p.flags) ? x : -x;
}
void main() {
    uint high, low; int signed_high, signed_low; float x; Pair local = pair;
    umulExtended(u, u, high, low); imulExtended(i, i, signed_high, signed_low);
    u = uaddCarry(u, high, low) + usubBorrow(u, low, high) + bitfieldInsert(u, u, i, i) + bitfieldReverse(u) % 3;
    i = bitfieldExtract(i, 1, 2) + bitCount(bitfieldExtract(u, 1, 2)) + findMSB(~i >> 1) % i;
    i += f.length() - quads.length();
    f[0] = twice(local, x) + modf(v[i], f[1]) + dot(v, v * outerProduct(v, v));
    f[5] = mod(x, 2) + float(isnan(x) != isinf(x));
    switch (i) { case 1: f[2] = subgroupInclusiveAdd(x); case 2: break; default: f[3] = subgroupClusteredMax(x, 2); }
    do { if (subgroupElect() || subgroupAllEqual(u) && all(lessThan(v, v.wzyx))) continue; } while (--i > 0);
    u = subgroupBallotBitCount(subgroupBallot(x > 0)) + subgroupShuffleUp(u, 1) + subgroupQuadSwapDiagonal(u);
    atomicCompSwap(u, atomicExchange(counter[0], 1), atomicMin(counter[1], atomicXor(u, 2)));
    atomicStore(u, atomicLoad(counter[2], gl_ScopeWorkgroup, 0, 0), gl_ScopeWorkgroup, 0, 0);
    barrier(); memoryBarrierBuffer();
    f[4] = texture(picture, v.xy).x + textureGather(picture, v.xy).y + textureProjLod(picture, v.xyz, 0).x
        + texelFetchOffset(picture, textureSize(picture, 0), 0, ivec2(1)).x + textureQueryLevels(picture);
    imageStore(volume, imageSize(volume), imageLoad(volume, ivec3(imageAtomicOr(volume, ivec3(0), 1))));
}
"""


@pytest.mark.parametrize("flags", [["-g"], ["-O"], ["-Os", "--target-env=vulkan1.3"], ["--target-env=vulkan1.2"]])
def test_a_shader_of_many_instructions(tmp_path, flags):
    code = spirv_file(tmp_path / "a.spv", MANY_INSTRUCTIONS, "--target-env=vulkan1.1", *flags).read_bytes()
    user = UserModule("a", code, None)
    assert [(b.set, b.index, b.kind, b.written) for b in user.module.bindings] == [
        (0, 0, "buffer", True),
        (0, 1, "buffer", False),
        (0, 2, "storage_image", True),
        (0, 3, "sampled_image", False),
    ]
    for module in (user.module, user.with_constant_lengths):
        toolchain_or_skip().validate(module.code, "vulkan{}.{}".format(*user.vulkan_version))


def test_every_bundled_kernel_loads_as_a_users_would():
    for variant in {variant.kernel: variant for variant in all_variants()}.values():
        declared = load_module(variant.name)
        user = UserModule(variant.name, declared.code, None)
        written = {binding.name for binding in user.module.bindings if binding.written}
        assert written <= {binding.name for binding in declared.bindings if binding.written}, variant.name
        assert written, variant.name
