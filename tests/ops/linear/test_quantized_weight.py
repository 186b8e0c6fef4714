"""Loading weights: from bytes and from GGUF files, their size on the device, and what is refused."""

import mmap

import gguf
import ml_dtypes
import numpy as np
import pytest
from quantized import FORMATS, dequantize, error, normal, random_blocks

import vkattn
from vkattn import QuantizedWeight
from vkattn.ops.linear.repack import restore_q5_k


@pytest.fixture
def gguf_tensors(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for format in FORMATS:
        writer.add_tensor(format, random_blocks(format, 12, 512), raw_dtype=gguf.GGMLQuantizationType[format])
    writer.add_tensor("norm", normal(64))
    writer.add_tensor("tiny", np.zeros((4, 50), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ1_S)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}


@pytest.mark.parametrize("format", FORMATS)
def test_a_tensor_of_a_gguf_file(device, gguf_tensors, format):
    assert not gguf_tensors[format].data.flags.writeable
    weight = QuantizedWeight.from_gguf(gguf_tensors[format])
    assert (weight.shape, weight.format, weight.device) == ((12, 512), format, device)
    x = normal(3, 512)
    want = x @ dequantize(random_blocks(format, 12, 512), format).T
    assert error(vkattn.linear(x, weight, kernel="tiled"), want) < 1e-5


@pytest.mark.once
def test_gguf_tensors_that_are_refused(gguf_tensors):
    with pytest.raises(vkattn.InvalidArgumentError, match=r"'norm'.*shape is \(64,\)"):
        QuantizedWeight.from_gguf(gguf_tensors["norm"])
    with pytest.raises(vkattn.InvalidArgumentError, match="'tiny'.*format is 'IQ1_S'"):
        QuantizedWeight.from_gguf(gguf_tensors["tiny"])
    with pytest.raises(vkattn.InvalidArgumentError, match="tensor is memmap"):
        QuantizedWeight.from_gguf(gguf_tensors["F16"].data)


@pytest.mark.once
@pytest.mark.parametrize(
    ("data", "shape", "format", "message"),
    [
        (bytes(176), (1, 256), "Q5_X", "format is 'Q5_X'.*Q5_K"),
        (bytes(176), (1, 256), None, "format is None"),
        (bytes(175), (1, 256), "Q5_K", "175 bytes.*take 176"),
        (bytes(352), (1, 256), "Q5_K", "352 bytes.*take 176"),
        (bytes(176), (2, 128), "Q5_K", r"\(2, 128\).*block size, 256"),
        (bytes(34), (1, 33), "Q8_0", "block size, 32"),
        (bytes(176), (256,), "Q5_K", "shape is"),
        (b"", (0, 256), "Q5_K", "shape is"),
        (bytes(176), (1.0, 256), "Q5_K", "shape is"),
        ("a" * 176, (1, 256), "Q5_K", "data is str"),
        (np.full(22, None), (1, 256), "Q5_K", "data is object"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_arguments_say_which(data, shape, format, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        QuantizedWeight.from_bytes(data, shape, format)


def test_a_buffer_that_is_gone_is_refused():
    with memoryview(bytes(34)) as released, mmap.mmap(-1, 34) as closed:
        pass
    for data, cause in ((released, "released"), (closed, "closed")):
        with pytest.raises(vkattn.InvalidArgumentError, match=f"data cannot be read.*{cause}"):
            QuantizedWeight.from_bytes(data, (1, 32), "Q8_0")


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, np.ravel, np.asfortranarray, lambda a: a.view("u2")])
def test_repacking_loses_no_bit(device, kind):
    blocks = np.random.default_rng(0).integers(0, 256, (43, 3 * 176), np.uint8)
    (piece,) = QuantizedWeight.from_bytes(kind(blocks), (43, 768), "Q5_K").pieces
    assert restore_q5_k(piece, 0, 43).numpy().tobytes() == blocks.tobytes()
    assert restore_q5_k(piece, 29, 6).numpy().tobytes() == blocks[29:35].tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_weights_stay_near_their_size_in_the_file(device, format):
    rows, depth = 1772, 1024  # in Q4_K just over 1 MiB, where the allocator rounds up most
    blocks = random_blocks(format, rows, depth)
    device.synchronize()
    before = device.statistics().bytes_in_use
    weight = QuantizedWeight.from_bytes(blocks, (rows, depth), format)
    device.synchronize()
    assert blocks.nbytes <= weight.nbytes <= (1.04 if format == "Q3_K" else 1.03) * blocks.nbytes
    assert device.statistics().bytes_in_use - before <= 1.15 * blocks.nbytes


def test_absurd_sizes_are_refused_at_once(device):
    with pytest.raises(vkattn.OutOfMemoryError, match="the weight takes"):
        QuantizedWeight.from_bytes(np.broadcast_to(np.uint8(0), (2**34, 176)), (2**34, 256), "Q5_K")
    with pytest.raises(vkattn.UnsupportedError, match="the most is 1,048,576"):
        QuantizedWeight.from_bytes(np.broadcast_to(np.float16(0), (1, 2**33)), (1, 2**33), "F16")


@pytest.mark.once
def test_a_big_endian_file(tmp_path):
    values = normal(4, 32)
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("floats", values.copy())
    writer.add_tensor("bf16", random_blocks("BF16", 4, 32), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.add_tensor("blocks", random_blocks("Q8_0", 4, 32), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    floats, *refused = gguf.GGUFReader(tmp_path / "big.gguf").tensors
    assert error(vkattn.linear(values, QuantizedWeight.from_gguf(floats), kernel="tiled"), values @ values.T) < 1e-5
    for tensor in refused:
        with pytest.raises(vkattn.InvalidArgumentError, match=f"'{tensor.name}'.*big-endian"):
            QuantizedWeight.from_gguf(tensor)


@pytest.mark.once
@pytest.mark.parametrize(
    ("data", "format", "message"),
    [
        (np.ones((4, 32), ml_dtypes.bfloat16), "F16", "bfloat16, which contradicts"),
        (np.ones((4, 16), np.float32), "F16", "float32, which contradicts"),
        (np.ones((4, 16), np.float64), "F32", "float64, which contradicts"),
        (np.ones((4, 32), np.int32), "F32", "int32, which contradicts"),
        (np.ones((4, 17), np.float16), "Q8_0", "quantize it first"),
        (np.ones((32, 4), np.float32), "F32", r"shape \(32, 4\)"),
        (np.ma.masked_equal(np.eye(4, 32, dtype=np.float32), 1), "F32", "masked array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_contradicts_its_format(data, format, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        QuantizedWeight.from_bytes(data, (4, 32), format)


@pytest.mark.once
def test_words_that_straddle_rows():
    blocks, x = random_blocks("Q8_0", 2, 32), normal(3, 32)
    weight = QuantizedWeight.from_bytes(blocks.ravel().view(np.uint32), (2, 32), "Q8_0")
    assert error(vkattn.linear(x, weight, kernel="tiled"), x @ dequantize(blocks, "Q8_0").T) < 1e-5


@pytest.mark.parametrize("heights", [(45,), (1, 33, 11), (32, 13)])
def test_parts_load_as_their_concatenation(device, monkeypatch, heights):
    """Uploads of a band at a time, whose edges fall inside the parts. The last part sets the prescale."""
    monkeypatch.setattr("vkattn.ops.linear.repack._UPLOAD_BYTES", 1)
    monkeypatch.setattr("vkattn.ops.linear.repack._THREADED_SCAN_BYTES", 1000)
    values = normal(45, 256)
    values[-1] *= 1e6
    first, *others = np.split(values, np.cumsum(heights)[:-1])
    joined = QuantizedWeight.from_parts([first.tobytes(), *others], values.shape, "F32", device)
    assert 2**14 <= np.abs(values).max() * joined.pieces[0].prescale < 2**15
    x = normal(1, 256)
    np.testing.assert_allclose(vkattn.linear(x, joined), x.astype(np.float64) @ values.T, rtol=1e-3, atol=1e-4)


@pytest.mark.kompute
def test_parts_that_end_inside_a_word(device):
    blocks, x = random_blocks("Q8_0", 7, 32), normal(3, 32)
    weight = QuantizedWeight.from_parts(np.split(blocks, [1, 4, 5]), (7, 32), "Q8_0", device)
    assert error(vkattn.linear(x, weight, kernel="tiled"), x @ dequantize(blocks, "Q8_0").T) < 1e-5


@pytest.mark.parametrize("lengths", [(), (34,), (34, 68), (17, 51), (68, 0)])
def test_parts_must_be_whole_rows_that_add_up(lengths):
    with pytest.raises(vkattn.InvalidArgumentError, match="one or more Q8_0 rows of 34 bytes, 2 in all"):
        QuantizedWeight.from_parts([bytes(length) for length in lengths], (2, 32), "Q8_0")


def test_parts_must_be_a_list_of_the_formats_type():
    with pytest.raises(vkattn.ArgumentTypeError, match="parts is bytes"):
        QuantizedWeight.from_parts(bytes(68), (2, 32), "Q8_0")
    with pytest.raises(vkattn.InvalidArgumentError, match="contradicts the format"):
        QuantizedWeight.from_parts([np.ones((2, 32), np.float32)], (4, 32), "F16")


def test_an_empty_weight_has_the_size_of_a_loaded_one_and_uploads_nothing(device):
    uploaded = device.statistics().bytes_uploaded
    empty = QuantizedWeight.empty((12, 512), "Q4_K", device)
    assert device.statistics().bytes_uploaded == uploaded
    loaded = QuantizedWeight.from_bytes(random_blocks("Q4_K", 12, 512), (12, 512), "Q4_K", device)
    assert (empty.shape, empty.format, empty.nbytes) == (loaded.shape, loaded.format, loaded.nbytes)


@pytest.mark.once
def test_precompiling_an_empty_weight_readies_its_loading(vulkan_only, make_device):
    device = make_device()
    with device.precompile():
        QuantizedWeight.empty((12, 512), "Q4_K", device)
    assert device.statistics().pipelines_compiled == 1
    QuantizedWeight.from_bytes(random_blocks("Q4_K", 12, 512), (12, 512), "Q4_K", device)
    assert device.statistics().pipelines_compiled == 1
