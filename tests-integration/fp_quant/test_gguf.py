"""GGUF files, against the gguf package's own quantizer, reader and writer."""

import re
import struct

import gguf
import numpy as np
import pytest
import torch
from damage import damaged_bytes
from fuzzing import fuzz, refused
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.fp_quant import quantize
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.gguf import load_file, save_file

MXFP4, Q8_0 = gguf.GGMLQuantizationType.MXFP4, gguf.GGMLQuantizationType.Q8_0
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def written_by_gguf(path, data, kind=MXFP4):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", data, raw_dtype=kind)
    return finished(writer, path)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 3), max_size=3), st.integers(1, 3), st.integers(0, 2**31))
def test_any_blocks_have_ggufs_values_and_are_written_back_unchanged(
    tmp_path_factory, leading, blocks, seed
):
    data = np.random.default_rng(seed).integers(0, 256, (*leading, blocks * 17), np.uint8)
    data[..., ::17] %= 253  # larger scales overflow fp32
    path = written_by_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", data)
    tensors = load_file(path)
    assert str(tensors["w"].scheme) == "mxfp4"
    assert np.array_equal(tensors["w"].numpy(), gguf.dequantize(data, MXFP4))
    save_file(tensors, path.with_suffix(".again"), architecture="llama")
    assert path.with_suffix(".again").read_bytes() == path.read_bytes()


def test_gguf_reads_our_values_and_plain_tensors(tmp_path, device):
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).to(device)
    tensors = {"q": quantize(x, "mxfp4", scales="search"), "b": x.bfloat16(), "h": x.half().T}
    save_file(tensors | {"i": x.int()}, tmp_path / "file", architecture="llama")
    loaded = load_file(tmp_path / "file")
    assert torch.equal(loaded["i"], x.int().cpu())
    for stored in gguf.GGUFReader(tmp_path / "file").tensors[:3]:
        tensor = tensors[stored.name].cpu()
        values = gguf.dequantize(stored.data, stored.tensor_type)
        assert np.array_equal(values, tensor.float().numpy())
        assert loaded[stored.name].dtype == tensor.dtype
        assert torch.equal(loaded[stored.name], tensor)


def test_metadata_of_every_type_is_passed_over_and_its_alignment_is_used(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "file", "llama")
    for kind in gguf.GGUFValueType:
        value = {"STRING": "é", "ARRAY": [["a", ""], ["b"]]}.get(kind.name, 1)
        writer.add_key_value(kind.name, value, kind)
    writer.add_custom_alignment(4096)
    arrays = {"empty": np.ones((2, 0), np.float32), "w": np.arange(6, dtype=np.int16).reshape(2, 3)}
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    loaded = load_file(finished(writer, tmp_path / "file"))
    torch.testing.assert_close(loaded, {name: torch.from_numpy(arrays[name]) for name in arrays})


def test_a_damaged_file_is_refused_quickly_or_is_no_larger_than_it_says(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "file", "llama")
    writer.add_array("scores", [0.5, 1.5])
    writer.add_array("bytes", b"ab")
    writer.add_array("tokens", ["a", "bc"])
    writer.add_tensor("plain", np.ones((2, 4), np.float32))
    writer.add_tensor("mxfp4", np.ones((2, 17), np.uint8), raw_dtype=MXFP4)
    writer.add_tensor("up.weight", np.ones((2, 1, 36), np.uint8), raw_dtype=NVFP4)
    writer.add_tensor("up.scale", np.ones(2, np.float32))
    writer.add_tensor("q8", np.ones((2, 34), np.uint8), raw_dtype=Q8_0)
    valid = finished(writer, path).read_bytes()
    header_bytes = gguf.GGUFReader(path).data_offset

    def check(case):
        path.write_bytes(damaged_bytes(case, valid, header_bytes))
        if not refused(lambda: load_file(path), "^load_file: "):
            assert sum((t + 0).numel() for t in load_file(path).values()) < 8 * len(valid)

    fuzz(check, 300)


@pytest.mark.parametrize("shape", [(), (2, 1, 2, 3, 4)], ids=["scalar", "conv3d"])
def test_shapes_that_gguf_writes_but_ggml_lacks_are_read(shape, tmp_path):
    values = torch.randn(shape)
    path = tmp_path / "file.gguf"
    written_by_gguf(path, values.numpy(), None)
    torch.testing.assert_close(*load_file(path).values(), values, rtol=0, atol=0)


def test_a_bf16_column_that_was_a_row_is_saved(tmp_path):
    column = torch.arange(4, dtype=torch.bfloat16)[None].T
    save_file({"w": column}, tmp_path / "file", architecture="llama")
    assert torch.equal(load_file(tmp_path / "file")["w"], column)


def nvfp4_file(path, data, scale):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("up.scale", np.array(scale, np.float32))
    writer.add_tensor("up.weight", data, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    return finished(writer, path)


@pytest.mark.parametrize(("leading", "scale"), [((2,), [1e-4]), ((3, 3), [0.5, 3.0, 1e-4])])
def test_nvfp4_is_multiplied_by_its_scale_once(leading, scale, tmp_path):
    data = np.random.default_rng(0).integers(0, 127, (*leading, 72), np.uint8)
    unscaled = gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4)
    factors = np.broadcast_to(np.float32(scale), len(data))
    expected = np.stack([rows * factor for rows, factor in zip(unscaled, factors, strict=True)])
    loaded = load_file(nvfp4_file(tmp_path / "file", data, scale))
    assert str(loaded["up.weight"].scheme) == "nvfp4"
    # Our global scale divides, so the factor is rounded once more.
    np.testing.assert_allclose(loaded["up.weight"].numpy(), expected, rtol=2**-22, atol=0)
    assert loaded["up.scale"].tolist() == [1.0] * len(scale)
    save_file(loaded, tmp_path / "again", architecture="llama")
    stored = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "again").tensors}
    assert np.array_equal(stored["up.weight"], data)
    np.testing.assert_allclose(stored["up.scale"], np.float32(scale), rtol=2**-23, atol=0)


def test_nvfp4_has_ggufs_values_for_every_scale_byte(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (64, 36), np.uint8)
    data[:, :4] = np.arange(256).reshape(64, 4) % 255
    loaded = load_file(written_by_gguf(tmp_path / "file", data, NVFP4))["w"]
    assert str(loaded.scheme) == "nvfp4"
    assert np.array_equal(loaded.numpy(), gguf.dequantize(data, NVFP4))


def test_a_scale_that_cannot_divide_expands_the_tensor(tmp_path):
    data = np.full((2, 1, 36), 0x35, np.uint8)
    loaded = load_file(nvfp4_file(tmp_path / "file", data, [0, -2]))["up.weight"]
    assert np.array_equal(loaded.numpy(), gguf.dequantize(data, NVFP4) * [[[0]], [[-2]]])


def test_gguf_reads_our_nvfp4_with_its_scale_and_inspect_lists_it(tmp_path, capsys):
    weight = quantize(torch.randn(3, 128), "nvfp4")
    save_file({"up.weight": weight}, path := tmp_path / "file.gguf", architecture="llama")
    codes, scale = (each.data for each in gguf.GGUFReader(path).tensors)
    values = gguf.dequantize(codes, NVFP4) * scale
    np.testing.assert_allclose(values, weight.numpy(), rtol=2**-22, atol=0)
    assert main(["inspect", str(path)]) == 0
    assert re.search("up.weight +3x128 +nvfp4", capsys.readouterr().out)


@pytest.mark.parametrize(("scale", "cause"), [([1, 2], "has shape"), ([np.nan], "is not finite")])
def test_an_unusable_nvfp4_scale_is_refused(scale, cause, tmp_path):
    with pytest.raises(ValueError, match=f"'up.scale' {cause}"):
        load_file(nvfp4_file(tmp_path / "file", np.ones((2, 36), np.uint8), scale))


def test_other_quantized_types_are_expanded(tmp_path):
    data = gguf.quantize(np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32), Q8_0)
    loaded = load_file(written_by_gguf(tmp_path / "file", data, Q8_0))["w"]
    assert np.array_equal(loaded.numpy(), gguf.dequantize(data, Q8_0))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("w", quantize(torch.ones(2, 32), "mxfp6"), "is mxfp6"),
        ("up.weight", quantize(torch.ones(2, 32), "nvfp4"), "not a multiple of 64"),
        ("w", quantize(torch.ones(2, 64), "nvfp4"), "ends in '.weight'"),
        ("w", quantize(torch.ones(2, 32), "mxfp4", activations="int8"), "rounds its inputs"),
        ("w", quantize(torch.ones(2, 40), "mxfp4"), "40 columns"),
        ("w", quantize(torch.ones(32, 32), "mxfp4").T, "Save its transpose"),
        ("w", torch.ones(2, dtype=torch.bool), "torch.bool"),
        ("w", torch.ones(()), "1 to 4 dimensions"),
        ("w" * 64, torch.ones(2), "63 bytes"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_the_old_file_stays(name, tensor, cause, tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ValueError, match=cause):
        save_file({name: tensor}, tmp_path / "file", architecture="llama")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_truncated_file_and_a_nan_scale_are_refused(tmp_path):
    path = written_by_gguf(tmp_path / "file", np.full((32, 17), 255, np.uint8))
    with pytest.raises(ValueError, match="scale byte 255"):
        load_file(path)
    whole = written_by_gguf(path, np.ones((32, 17), np.uint8)).read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            load_file(path)


def test_two_tensors_of_one_name_and_an_alignment_of_zero_are_refused(tmp_path):
    path = tmp_path / "model.gguf"
    save_file({"first": torch.ones(2), "other": torch.ones(2)}, path, architecture="llama")
    path.write_bytes(path.read_bytes().replace(b"other", b"first"))
    with pytest.raises(ValueError, match="the same name"):
        load_file(path)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_uint32("general.alignment", 0)
    with pytest.raises(ValueError, match="power of two"):
        load_file(finished(writer, path))


@pytest.mark.parametrize(
    ("version", "counts", "body", "cause"),
    [
        (4, (0, 0), b"", "version 2 or 3"),
        (3, (0, 1), struct.pack("<QI", 0, 99), "a value of type 99"),
        (3, (1, 0), struct.pack("<QI", 0, 65), "65 dimensions"),
        (3, (1, 0), struct.pack("<QIQIQ", 0, 1, 33, MXFP4, 0), "whole MXFP4 blocks"),
    ],
    ids=range(4),
)
def test_a_fault_in_the_header_is_named(version, counts, body, cause, tmp_path):
    (tmp_path / "file").write_bytes(b"GGUF" + struct.pack("<IQQ", version, *counts) + body)
    with pytest.raises(ValueError, match=cause):
        load_file(tmp_path / "file")
