// Where there are too few sums to fill a device, SHARES invocations of a workgroup each take a share of one's terms.
// The including shader declares THREADS and SHARES, both powers of two.

// The sums of a workgroup. Neighbouring invocations work on neighbouring sums.
const uint GROUP_SUMS = THREADS / SHARES;

uint own_sum() { return gl_LocalInvocationIndex % GROUP_SUMS; }

uint own_share() { return gl_LocalInvocationIndex / GROUP_SUMS; }

shared vec4 share_values[SHARES > 1 ? THREADS : 1];

// The total, or the largest, of the shares' values, joined in a fixed order. The whole workgroup must call it.
vec4 join_shares(vec4 value, bool is_max) {
    if (SHARES == 1) return value;
    uint thread = gl_LocalInvocationIndex;
    share_values[thread] = value;
    barrier();
    [[dont_unroll]] for (uint stride = THREADS / 2; stride >= GROUP_SUMS; stride /= 2) {
        if (thread < stride) {
            vec4 other = share_values[thread + stride];
            share_values[thread] = value = is_max ? max(value, other) : value + other;
        }
        barrier();
    }
    value = share_values[own_sum()];
    barrier();
    return value;
}

vec4 total_of_shares(vec4 value) { return join_shares(value, false); }

mat4 total_of_shares(mat4 value) {
    REPEAT(i, 4) value[i] = total_of_shares(value[i]);
    return value;
}
