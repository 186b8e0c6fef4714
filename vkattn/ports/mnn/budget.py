"""What a pipeline needs of a device, worked out before anything runs."""

from dataclasses import dataclass
from typing import Literal

from vkattn.integers import ceil_div, round_up
from vkattn.ports.workgroups import LEAST_SOFTMAX_SHARES, score_bytes
from vkattn.runtime.capabilities import Capabilities, Limits

Pipeline = Literal["decode", "short_prefill", "long_prefill"]

# MNN's padding units for long prefill: of tokens and value channels, and of key channels.
TILE = 32
TILE_DK = 4
SCORE_BYTES = 64 * 2**20
THREADS = 64  # the invocations of a workgroup, as in grid.glsl
# More than any shader spends in the loops that read and write its tiles, and join its shares.
TILE_LOOPS = 200
# The rows of a softmax workgroup where scores are key-major, so that neighbouring invocations read neighbouring words.
KEY_MAJOR_ROWS = 4
_SUM_BLOCK = 256  # BLOCK of sum.glsl


@dataclass(frozen=True)
class Sizes:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    itemsize: int = 4  # of the widest of Q, K and V

    @property
    def query_bytes(self) -> int:
        """The most that one query takes in any array that is made slice by slice."""
        return 4 * self.batch * self.heads * max(round_up(self.kv_len, TILE), self.head_dim, self.value_dim + 3)

    def whole_bytes(self, pipeline: Pipeline) -> int:
        """The largest of the arrays that are made whole, and not slice by slice."""
        depth = max(self.head_dim, self.value_dim)
        if pipeline != "long_prefill":
            return self.itemsize * self.batch * self.kv_heads * round_up(self.kv_len, 4) * depth
        tokens = max(self.kv_heads * round_up(self.kv_len, TILE), self.heads * round_up(self.q_len, TILE))
        return self.itemsize * self.batch * tokens * round_up(depth, TILE)


def sum_loops(terms: int, unroll: int = 4) -> int:
    """The loop iterations of a shader that includes sum.glsl. A driver also counts the pass that leaves a loop."""
    return ceil_div(terms, unroll) + 2 * ceil_div(terms, _SUM_BLOCK) + TILE_LOOPS


def softmax_loops(keys: int) -> int:
    """Three passes over the keys, four at a time, and two reductions."""
    return 3 * ceil_div(keys, 4 * LEAST_SOFTMAX_SHARES) + 24


def score_budget(capabilities: Capabilities) -> int:
    """The bytes of scores that a pipeline holds at once, unless its smallest slice is more."""
    return score_bytes(capabilities, SCORE_BYTES)


def slice_queries(capabilities: Capabilities, sizes: Sizes) -> int:
    """How many queries a prefill pipeline scores at once: a multiple of 4, and of `TILE` where there is room."""
    count = score_budget(capabilities) // sizes.query_bytes
    return max(4, count - count % (TILE if count >= TILE else 4))


def obstacle(limits: Limits, pipeline: Pipeline, sizes: Sizes) -> str | None:
    """Why the device cannot run the pipeline, or None if it can."""
    keys = round_up(sizes.kv_len, TILE)
    loops = max(
        sum_loops(sizes.head_dim),
        sum_loops(keys, 8 if pipeline == "decode" else 4),
        softmax_loops(keys),
    )
    if loops > limits.loop_iterations:
        return f"needs {loops:,} loop iterations in one invocation, and the device allows {limits.loop_iterations:,}"
    nbytes = max(sizes.whole_bytes(pipeline), sizes.query_bytes * (1 if pipeline == "decode" else 4))
    if nbytes > limits.binding_reach:
        return f"needs an array of {nbytes:,} bytes, and the device binds at most {limits.binding_reach:,}"
    return None
