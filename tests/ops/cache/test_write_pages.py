"""`write_pages` changes the slots that it is given, and no other bit."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, kernels_in, normal, once
from view_cases import awkward_views

import vkattn
from vkattn import reference, to_device, write_pages


class Pools:
    """Two pools, and what they should hold, as [slots,Hk,·]."""

    def __init__(self, device, pages=5, page_size=4, dims=(16, 16), dtype=FP16, layout="bhsd"):
        self.layout, self.seeds = layout, iter(range(100))
        self.want = [normal(pages * page_size, 2, dim, dtype=dtype, seed=next(self.seeds)) for dim in dims]
        by_page = (each.reshape(pages, page_size, 2, -1).swapaxes(1, layout.index("s")) for each in self.want)
        self.tensors = [to_device(each, device) for each in by_page]

    def tokens(self, count, dtype=FP16):
        return [normal(count, *each.shape[1:], dtype=dtype, seed=next(self.seeds)) for each in self.want]

    def write(self, k, v, slots):
        write_pages(*self.tensors, k, v, slots, layout=self.layout)

    def check(self, k=None, v=None, slots=()):
        for tensor, want, new in zip(self.tensors, self.want, (k, v), strict=True):
            for token, slot in enumerate(slots):
                if 0 <= slot < len(want):
                    want[slot] = new[token].astype(FP32).astype(want.dtype)
            assert tensor.numpy().swapaxes(1, self.layout.index("s")).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("source", "dtype", "dims"),
    [
        (FP16, FP16, (16, 16)),
        (FP32, FP16, (16, 8)),
        (FP32, BF16, (7, 5)),
        once(BF16, FP32, (8, 8)),
        once(BF16, FP16, (6, 2)),
        once(FP16, BF16, (4, 12)),
        once(np.float64, FP32, (1, 3)),
    ],
)
def test_tokens_are_converted_as_numpy_does(device, source, dtype, dims):
    for layout, page_size in (("bhsd", 4), ("bshd", 1), ("bhsd", 3), ("bshd", 16)):
        pools = Pools(device, 20, page_size, dims, dtype, layout)
        (k, v), slots = pools.tokens(7, source), [19, 0, -1, 7, 8, 20 * page_size - 2, -1]
        k[0, 0, 0], v[1, 1, -1], k[3, 0, 0] = np.inf, 3e-6, -0.0
        pools.write(k, v, slots)
        pools.check(k, v, slots)


def test_slots_out_of_range_are_skipped_on_the_device(device):
    pools = Pools(device)
    (k, v), slots = pools.tokens(7), np.int32([20, -2, 3, 2**31 - 1, -(2**31), 19, 2**30])
    with device.profile() as profile:
        pools.write(*(to_device(each, device) for each in (k, v, slots)))
    pools.check(k, v, slots)
    assert len(profile.records) == 1 and kernels_in(profile) == {"write_pages"}


def test_a_replay_writes_new_tokens_to_new_slots_and_attention_reads_them(device):
    pools, q = Pools(device, 2, 16, layout="bshd"), normal(1, 1, 4, 16, dtype=FP16)
    inputs = [to_device(each, device) for each in (*pools.tokens(3), np.int32([0, 1, 2]))]
    with device.capture() as graph:
        pools.write(*inputs)
        out = vkattn.attention(to_device(q, device), *pools.tensors, block_table=[[1, 0]], kv_lens=32, layout="bshd")
    pools.check()
    for slots in ([5, 31, 16], [-1, 5, 0]):
        k, v = pools.tokens(3)
        for tensor, array in zip(inputs, (k, v, slots), strict=True):
            to_device(array, out=tensor)
        graph.replay()
        pools.check(k, v, slots)
        assert_close(out.numpy(), reference.attention(q, *(each[None] for each in pools.want), layout="bshd"))


@pytest.mark.once
def test_one_pool_of_latents_is_written_as_its_two_ranges_of_columns(device):
    pool, latents = vkattn.zeros((2, 1, 4, 8), device=device), normal(8, 1, 8)
    vkattn.write_pages(pool[..., :6], pool[..., 6:], latents[..., :6], latents[..., 6:], np.arange(8))
    assert np.array_equal(pool.numpy().reshape(8, 1, 8), latents)


@pytest.mark.once
def test_pools_may_be_any_views(device):
    pools = Pools(device, dims=(6, 6))
    old, (k, v), slots = [each.numpy() for each in pools.tensors], pools.tokens(3), [9, 0, 19]
    for views in zip(*(awkward_views(each, device) for each in old), strict=True):
        pools.tensors = [view for _, view, _ in views]
        pools.write(k, v, slots)
        pools.check(k, v, slots)
        for _, view, holds in views:
            holds(view.numpy())
    pools.tensors = list(to_device(np.stack(old, axis=1), device).swapaxes(0, 1))  # K and V in each page
    pools.write(k, v, slots)
    pools.check(k, v, slots)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("limits", [{"buffer_range": 4096}, {"workgroup_count": 2}], ids=str)
@pytest.mark.parametrize(("pages", "page_size", "layout"), [(70, 4, "bhsd"), (2, 150, "bhsd"), (1, 300, "bshd")])
def test_pools_past_the_limits(make_device, limits, pages, page_size, layout):
    pools = Pools(make_device(limits=limits), pages, page_size, layout=layout)
    (k, v), slots = pools.tokens(130), np.random.default_rng(0).permutation(280)[:130]
    pools.write(k, v, slots)
    pools.check(k, v, slots)


@pytest.mark.once
def test_nothing_to_write(device):
    pools = Pools(device)
    pools.write(*pools.tokens(0), [])
    pools.write(*pools.tokens(2), [-1, -1])
    pools.check()
    write_pages(*(each[:0] for each in pools.tensors), *pools.tokens(1), [-1])


@pytest.mark.once
def test_a_refused_call_writes_nothing(device):
    pools = Pools(device)
    (k_pool, v_pool), (k, v) = pools.tensors, pools.tokens(2)
    for changes, message in (
        (dict(slots=[0, 20]), "slots holds 20; each must be from -1 to 19"),
        (dict(slots=[0, -2]), "slots holds -2"),
        (dict(slots=[[0, 1]]), "slots has shape"),
        (dict(slots=[0.0, 1.0]), "slots is float64"),
        (dict(slots=[0]), r"k has shape \(2, 2, 16\).*\(1, 2, 16\)"),
        (dict(v=v[..., :8]), "v has shape"),
        (dict(layout="bshd"), "k has shape.*layout"),
        (dict(k_pool=k_pool.numpy()), "k_pool is a host array"),
        (dict(v_pool=v_pool[:4]), "v_pool is float16"),
        (dict(v_pool=v_pool.astype(FP32)), "v_pool is float32"),
        (dict(v_pool=k_pool), "k_pool overlaps v_pool"),
        (dict(v=k_pool[:2, :, 0]), "v overlaps k_pool"),
        (dict(k_pool=np.broadcast_to(k_pool[:1], k_pool.shape)), "k_pool is broadcast"),
    ):
        with pytest.raises(vkattn.InvalidArgumentError, match=message):
            write_pages(**dict(k_pool=k_pool, v_pool=v_pool, k=k, v=v, slots=[0, 1]) | changes)
    pools.check()
