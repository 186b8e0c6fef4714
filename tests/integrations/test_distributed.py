"""Two gloo processes on loopback. Each runs this file as a script."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vkattn
from vkattn import reference

pytestmark = pytest.mark.once


def test_two_ranks_give_attention_over_all_keys(tmp_path):
    pytest.importorskip("torch")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = os.pathsep.join([str(Path(vkattn.__file__).parents[1]), *sys.path])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": paths}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), (tmp_path / "rendezvous").as_uri()],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0], "\n".join(outputs)
    assert all("every case ran" in output for output in outputs)


def test_no_process_group_is_a_clear_error():
    pytest.importorskip("torch")
    with pytest.raises(vkattn.InvalidArgumentError, match="init_process_group"):
        vkattn.integrations.distributed.attention(*np.zeros((3, 1, 1, 1, 8)))


def run_rank(rank, rendezvous):
    import torch

    timeout = datetime.timedelta(seconds=240)
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    attention, random = vkattn.integrations.distributed.attention, np.random.default_rng(0)
    q, (k, v) = random.standard_normal((2, 4, 4, 8), np.float32), random.standard_normal((2, 2, 2, 11, 8), np.float32)

    def shard(array, cut, axis=2):
        return np.split(array, [cut], axis)[rank]

    def assert_close(got, want, limit=1e-5):
        assert reference.relative_error(got, want) < limit

    options = dict(causal=True, window=(6, None), sinks=random.standard_normal(4), alibi_slopes=random.random(4))
    bias = random.standard_normal((4, 4, 11))
    for cut, q_offset in ((9, None), (4, [2, 5]), (0, None), (11, None)):  # with 9, some queries see nothing of rank 1
        ours = (q, shard(k, cut), shard(v, cut))
        got = attention(*ours, bias=shard(bias, cut), q_offset=q_offset, return_lse=True, **options)
        want = reference.attention(q, k, v, bias=bias, q_offset=q_offset, return_lse=True, **options)
        assert_close(got[0], want[0])
        assert_close(got[1], want[1])

    # Item 1 has 3 keys on rank 0 and 2 on rank 1.
    tensors = [vkattn.to_device(array) for array in (q, shard(k, 6), shard(v, 6))]
    got = attention(*tensors, kv_lens=[[6, 3], [5, 2]][rank], causal=True).numpy()
    assert_close(got[:1], reference.attention(q[:1], k[:1], v[:1], causal=True))
    assert_close(got[1:], reference.attention(q[1:], *(x[1:, :, [0, 1, 2, 6, 7]] for x in (k, v)), causal=True))

    halves = [torch.from_numpy(array).bfloat16().transpose(1, 2) for array in (q, k, v)]
    got = attention(halves[0], *(x[:, slice(5) if rank == 0 else slice(5, None)] for x in halves[1:]), layout="bshd")
    assert got.dtype == torch.bfloat16
    assert_close(got.float(), reference.attention(*(x.float().numpy() for x in halves), layout="bshd"), 8e-3)

    with pytest.raises(vkattn.VkattnError, match=["failed on rank 1", "same head size"][rank]):
        attention(q, k[..., : 8 - rank], v)
    with pytest.raises(vkattn.InvalidArgumentError, match="not on all ranks"):
        attention(q[:, :, rank:], k, v)

    alone = [torch.distributed.new_group([each]) for each in range(2)]
    assert_close(attention(q, k, v, group=alone[rank], causal=True), reference.attention(q, k, v, causal=True))
    with pytest.raises(vkattn.InvalidArgumentError, match="does not include"):
        attention(q, k, v, group=alone[1 - rank])
    torch.distributed.destroy_process_group()
    print("every case ran")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
