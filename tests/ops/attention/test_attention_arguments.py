"""What `attention` takes, gives back and refuses."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, check, normal, qkv, refused, run

import vkattn
from vkattn import reference

Q, K, V = qkv(batch=2, heads=4, kv_heads=2)

# The argument that the message must start with or name, and the call's changes.
BAD = [
    ("^q ", {"q": Q[0]}),
    ("^q ", {"q": None}),
    ("^q ", {"q": "text"}),
    ("^q ", {"q": [[1.0], [1.0, 2.0]]}),
    ("^q ", {"q": Q.astype(np.int32)}),
    ("^q ", {"q": Q.astype(np.complex64)}),
    ("^q ", {"q": Q[..., :0], "k": K[..., :0]}),
    ("^k ", {"k": K.astype(FP32)}),
    ("^k ", {"k": K[..., :4]}),
    ("^k ", {"k": K[:1], "v": V[:1]}),
    ("^k's 2 heads", {"q": Q[:, :3]}),
    ("^k's 0 heads", {"k": K[:, :0], "v": V[:, :0]}),
    ("^v ", {"v": V.astype(BF16)}),
    ("^v ", {"v": V[:, :, :5]}),
    ("^v ", {"v": V[..., :0]}),
    ("^mask ", {"mask": np.ones((9, 21), np.int64)}),
    ("^mask ", {"mask": np.ones((9, 21), np.uint8)}),
    ("^mask ", {"mask": np.ones((9, 20), bool)}),
    ("^mask ", {"mask": np.ones((2, 9, 21), bool)}),
    ("^mask ", {"mask": np.ones((1, 2, 4, 9, 21), bool)}),
    ("^bias ", {"bias": np.ones((9, 21), bool)}),
    ("^bias ", {"bias": np.ones((21, 9))}),
    *(("^causal ", {"causal": value}) for value in ("yes", 2, 0.5, None, np.ones(2, bool))),
    *(("^scale ", {"scale": value}) for value in ("1", np.nan, np.inf, 1e39, [1, 2])),
    *(("^q_offset ", {"q_offset": value}) for value in (1.5, [1, 2, 3], [[1, 2]], 2**40, 2**70, True)),
    *(("^kv_lens ", {"kv_lens": value}) for value in ([1], [1, 22], [-1, 3], [1.0, 2.0], [True, True])),
    *(("^window ", {"window": value}) for value in (3, (3,), (-1, 0), (1.0, 2), (1, 2, 3), "ab")),
    *(("^softcap ", {"softcap": value}) for value in (0, -1.0, np.inf, np.nan, "1", True)),
    *(("^sinks ", {"sinks": value}) for value in (1.0, np.ones(2), np.ones(4, bool))),
    ("^alibi_slopes ", {"alibi_slopes": np.ones((3, 4))}),
    *(("^layout ", {"layout": value}) for value in ("bhds", None, np.array(["bhsd", "bshd"]))),
    ("^return_lse ", {"return_lse": "yes"}),
    *(("^kernel ", {"kernel": value}) for value in ("flash", None, ["auto"], np.array(["auto", "auto"]))),
    *(("^device ", {"device": value}) for value in (1.0, True, "no such name")),
    ("^out ", {"out": Q.tolist()}),
    ("^out ", {"out": np.empty(Q.shape, FP32)}),
    ("^out ", {"out": np.empty((2, 9, 4, 8), FP16)}),
    ("^out is read-only", {"out": np.broadcast_to(Q.copy(), Q.shape)}),
    ("^out overlaps q", {"out": Q}),
    ("^out overlaps q", {"out": Q[::-1]}),
]


@pytest.mark.once
@pytest.mark.parametrize(("match", "changes"), BAD, ids=["-".join(changes) for _, changes in BAD])
def test_bad_input_raises_before_any_dispatch(device, match, changes):
    with refused(device, match):
        vkattn.attention(**{"q": Q, "k": K, "v": V, **changes})


@pytest.mark.once
@pytest.mark.parametrize("name", ["k", "v", "mask", "bias", "q_offset", "kv_lens", "sinks", "alibi_slopes", "out"])
def test_tensors_of_two_devices_are_refused(device, make_device, name):
    arrays = {"q": Q, "k": K, "v": V, "mask": normal(21), "bias": normal(21), "out": Q}
    arrays |= {"q_offset": [1, 2], "kv_lens": [1, 2], "sinks": normal(4), "alibi_slopes": normal(4)}
    other = make_device()
    tensors = {key: vkattn.to_device(array, other if key == name else device) for key, array in arrays.items()}
    with refused(device, f"^{name} is on another Device than q"):
        vkattn.attention(**tensors)


@pytest.mark.once
def test_other_refusals(device, make_device):
    q, k, v = (vkattn.to_device(array, device) for array in qkv(keys=9))
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        with refused(device, f"^out overlaps {name}"):
            vkattn.attention(q, k, v, out=tensor)
    with refused(device, "^q is on another Device than device"):
        vkattn.attention(q, k, v, device=make_device())
    with refused(device, "^q is a host array"), device.capture():
        vkattn.attention(Q, K, V)
    with refused(device, "^v has a head size of 577", vkattn.UnsupportedError):
        vkattn.attention(*qkv(value_dim=577))
    with refused(device, 'kernel="coopmat".* float32', vkattn.UnsupportedError):
        vkattn.attention(*qkv(dtype=FP32), kernel="coopmat")
    plain = make_device(without=["cooperative_matrix"])
    with refused(plain, 'kernel="coopmat"', vkattn.UnsupportedError):
        vkattn.attention(Q, K, V, kernel="coopmat", device=plain)


@pytest.mark.parametrize("kernel", ["auto", "staged"])
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"heads": 0}, {"queries": 0, "keys": 0}], ids=str)
def test_empty_calls_give_empty_results(device, sizes, kernel):
    q, k, v = qkv(value_dim=5, **sizes)
    for arrays in ((q, k, v), [vkattn.to_device(array, device) for array in (q, k, v)]):
        with device.profile() as profile:
            got, lse = vkattn.attention(*arrays, kv_lens=[0] * len(q), causal=True, return_lse=True, kernel=kernel)
        assert (got.shape, got.dtype, lse.shape, lse.dtype) == ((*q.shape[:3], 5), FP16, q.shape[:3], FP32)
        assert type(got) is type(arrays[0]) and not profile.records


@pytest.mark.parametrize("kernel", ["auto", "portable", "decode", "staged", "cross"])
def test_no_keys_give_zeros(device, kernel):
    out = vkattn.to_device(np.full((1, 2, 9, 8), np.nan, FP16), device)
    _, lse = vkattn.attention(*qkv(keys=0), out=out, return_lse=True, kernel=kernel)
    assert not out.numpy().any() and np.isneginf(lse).all()


@pytest.mark.once
def test_no_keys_leave_the_sinks_as_the_lse(device):
    options = {"sinks": [1.5, -2.0], "mask": np.ones((9, 0), bool), "return_lse": True}
    got, lse = vkattn.attention(*qkv(keys=0), **options)
    assert not got.any()
    np.testing.assert_allclose(lse, np.broadcast_to([[1.5], [-2.0]], lse.shape), atol=1e-6)


def test_the_result_is_of_the_kind_of_q(device):
    q, k, v = qkv()
    want = reference.attention(q, k, v)
    got, lse = vkattn.attention(vkattn.to_device(q, device), k, v, return_lse=True)
    assert isinstance(got, vkattn.Tensor) and isinstance(lse, vkattn.Tensor)
    assert (got.shape, got.dtype, got.device, lse.dtype) == (q.shape, FP16, device, FP32)
    assert_close(got.numpy(), want)
    got, lse = vkattn.attention(q, vkattn.to_device(k, device), v, return_lse=True)
    assert (type(got), got.dtype, type(lse), lse.dtype) == (np.ndarray, FP16, np.ndarray, FP32)
    assert_close(got, want)


@pytest.mark.once
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_pytorch_tensors(name):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, name)
    arrays = [torch.from_numpy(array).to(dtype).swapaxes(1, 2).contiguous().swapaxes(1, 2) for array in qkv(queries=40)]
    got, lse = vkattn.attention(arrays[0].requires_grad_(), *arrays[1:], return_lse=True)
    assert (got.dtype, lse.dtype) == (dtype, torch.float32)
    want = reference.attention(*(array.detach().double().numpy() for array in arrays))
    assert_close(got.double().numpy(), want, BF16 if name == "bfloat16" else name)
    out = torch.full_like(got, torch.nan)
    assert vkattn.attention(*arrays, out=out, return_lse=True)[0] is out
    assert torch.equal(out, got)


def test_float64_is_computed_in_fp32_and_returned_as_float64():
    arrays = qkv(queries=40, dtype=np.float64)
    got, lse = vkattn.attention(*arrays, return_lse=True)
    assert (got.dtype, lse.dtype) == (np.float64, FP32)
    assert_close(got, reference.attention(*arrays))
    assert (got == vkattn.attention(*(array.astype(FP32) for array in arrays), return_lse=True)[0]).all()


def _read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def _unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


VIEWS = {
    "Fortran order": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "every other": lambda array: np.repeat(np.repeat(array, 2, axis=3), 3, axis=2)[:, :, ::3, ::2],
    "broadcast items": lambda array: np.broadcast_to(array[:1], array.shape),
    "broadcast tokens": lambda array: np.broadcast_to(array[:, :, :1], array.shape),
    "broadcast columns": lambda array: np.broadcast_to(array[..., :1], array.shape),
    "big-endian": lambda array: array.astype(">f2"),
    "read-only": _read_only,
    "unaligned": _unaligned,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(device, fused, view):
    q, k, v = (view(array) for array in qkv(batch=2))
    got, _ = vkattn.attention(q, k, v, return_lse=True, kernel=fused)
    assert got.tobytes() == check(device, fused, *(np.array(array, FP16, order="C") for array in (q, k, v))).tobytes()


def test_broadcast_keys_and_values_are_uploaded_once(device):
    q, k, v = qkv(batch=50)
    run(
        device, "portable", q, np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:1], v.shape)
    )  # self-tests upload too
    before = device.statistics().bytes_uploaded
    run(device, "portable", q, np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:1], v.shape))
    assert device.statistics().bytes_uploaded - before <= 2 * q.nbytes + 2 * k[:1].nbytes  # `run` uploads an output


@pytest.mark.parametrize("resident", [False, True])
def test_bshd_swaps_the_axes_of_q_k_v_and_the_result_only(device, fused, resident):
    arrays = qkv(batch=2)
    want, want_lse = run(device, fused, *arrays, causal=True)
    swapped = [array.swapaxes(1, 2).copy() for array in arrays]
    swapped[1:] = [vkattn.to_device(array, device) if resident else array for array in swapped[1:]]
    got, lse = run(device, fused, *swapped, causal=True, layout="bshd")
    assert np.array_equal(got.swapaxes(1, 2), want) and np.array_equal(lse, want_lse)


def test_out_is_filled_and_returned(device):
    q, k, v = qkv()
    want, _ = vkattn.attention(q, k, v, return_lse=True)
    whole = np.full((1, 2, 9, 16), np.nan, FP16)
    out = whole[..., ::2]
    assert vkattn.attention(q, k, v, out=out, return_lse=True)[0] is out
    assert np.array_equal(out, want) and np.isnan(whole[..., 1::2]).all()
    out = vkattn.to_device(np.full_like(want, np.nan), device)
    assert vkattn.attention(vkattn.to_device(q, device), k, v, out=out, return_lse=True)[0] is out
    assert np.array_equal(out.numpy(), want)
