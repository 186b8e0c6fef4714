"""Holds a family of `linear` kernels to known values before a driver is trusted with it."""

import numpy as np

from vkattn.core.arrays import upload
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, HostArray
from vkattn.ops.linear.plan.plans import Family, Hardware, LinearProblem, plans
from vkattn.ops.linear.repack import repack
from vkattn.ops.linear.run import run_plan
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.runtime.device import Device

_ROWS, _BLOCKS = 45, 2


def gives_known_values(device: Device, hardware: Hardware, family: Family) -> bool:
    """Ragged tiles, a different code everywhere, subnormal scales, and tokens of rising size past fp16's range."""
    tokens = 2 if family in (Family.MATVEC, Family.MATVEC_SUBGROUPS, Family.COOPMAT_MATVEC) else 19
    problem = LinearProblem("Q5_K", _ROWS, _BLOCKS * 256, tokens, FLOAT32)
    plan = next(plans(hardware, problem, [family]), None)
    if plan is None:
        return False
    random = np.random.default_rng(0)
    blocks, values = _known_weights(random)
    x = (random.standard_normal((tokens, problem.depth)) * np.geomspace(1, 1e5, tokens)[:, None]).astype(np.float32)
    pieces, rows = [], blocks.reshape(_ROWS, -1)
    for piece in QuantizedWeight.empty(values.shape, "Q5_K", device).pieces:
        pieces.append(repack([rows[: piece.rows]], piece))  # a rehearsal would not see the kernel of `from_bytes`
        rows = rows[piece.rows :]
    out = Tensor.empty(device, (tokens, _ROWS), FLOAT32)
    run_plan(plan, upload(x, device, "x"), pieces, None, out)
    got = out.numpy()
    want = x @ values.T
    return bool((np.abs(got - want).max(axis=1) <= 3e-3 * np.abs(want).max(axis=1)).all())


def _known_weights(random: np.random.Generator) -> tuple[HostArray, HostArray]:
    """Q5_K blocks and their weights. Every group has scale 63 and minimum 63, times the block's own factors."""
    codes = random.integers(0, 32, (_ROWS, _BLOCKS, 8, 32), np.uint8)
    factors = (random.integers(8, 64, (_ROWS, _BLOCKS, 2)) * [2.0**-24, 2.0**-20]).astype(np.float16)
    fifth_bits = np.packbits(codes >> 4, axis=2, bitorder="little")[:, :, 0]
    nibbles = (codes[:, :, ::2] & 15 | codes[:, :, 1::2] << 4).reshape(_ROWS, _BLOCKS, 128)
    scales = np.full((_ROWS, _BLOCKS, 12), 0xFF, np.uint8)
    blocks = np.concatenate([factors.view(np.uint8), scales, fifth_bits, nibbles], axis=2)
    values = 63 * (factors[..., :1].astype(np.float64) * codes.reshape(_ROWS, _BLOCKS, 256) - factors[..., 1:])
    return blocks, values.reshape(_ROWS, -1)
