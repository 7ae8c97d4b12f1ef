import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import SCHEMES, TOKENS, TinyLM, packed_bytes, quantized_names, snapshot
from torch import nn

from fewbits.fp_quant import QuantizedLinear, Scheme, load, quantize_model, save
from fewbits.fp_quant._io import tensor_file
from fewbits.kernels import E4M7, E5M2


def saved_model(path, scheme="nvfp4", dtype=torch.float32):
    model = TinyLM().to(dtype)
    quantize_model(model, scheme, progress=False)
    save(model, path)
    return model


@pytest.fixture
def path(tmp_path):
    saved_model(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_refused(path, message, model=None):
    model = model or TinyLM()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        load(model, path)
    assert snapshot(model) == before


def rewrite(path, change, *, sign=False):
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["fewbits.fp_quant"])
    entries = safetensors.torch.load(path.read_bytes())
    change(manifest, entries)
    if sign:
        del manifest["sha256"]
        manifest["sha256"] = tensor_file.checksum(manifest, entries)
    safetensors.torch.save_file(entries, path, {"fewbits.fp_quant": json.dumps(manifest)})


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(E4M7, (2, 7), E5M2)], ids=str)
@pytest.mark.parametrize("start", ["plain", "quantized", "meta"])
def test_a_loaded_model_is_bit_equal_and_saves_the_same_bytes(tmp_path, scheme, start):
    original = saved_model(tmp_path / "a", scheme, torch.bfloat16)
    with torch.device("meta" if start == "meta" else "cpu"):
        model = TinyLM() if start == "meta" else TinyLM().bfloat16()
        if start == "quantized":
            quantize_model(model, "mxfp8")
        assert load(model, str(tmp_path / "a")) is model
    assert torch.equal(model(TOKENS), original(TOKENS))
    assert model.lm_head.weight is model.embed.weight
    assert model.layers[3].weight is model.layers[0].weight
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in original.parameters()
    ]
    save(model, tmp_path / "b")  # after a forward pass
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_loaded_codes_start_on_a_cache_line(path):
    model = load(TinyLM(), path)
    weights = map(model.get_parameter, quantized_names(model))
    assert {part.data_ptr() % 64 for weight in weights for part in weight._parts()} == {0}


def test_a_real_model_keeps_its_dtype(path):
    model, reference = TinyLM().half(), load(TinyLM(), path)
    model.ramp = torch.full((99,), 7)  # a cache that has grown
    load(model, path)
    assert {p.dtype for p in model.parameters()} == {torch.float16}
    assert packed_bytes(model.out.weight) == packed_bytes(reference.out.weight)
    assert (model.ramp == 7).all()


def test_buffers_that_to_empty_left_as_garbage_are_filled(path):
    model = TinyLM()
    model.ramp.fill_(torch.nan)
    assert torch.equal(load(model, path).ramp, TinyLM().ramp)


def test_tensors_that_cannot_be_written_are_replaced(path):
    with torch.inference_mode():
        model = TinyLM()
    model.ramp = torch.ones(1).expand(32)
    assert torch.equal(load(model, path)(TOKENS), load(TinyLM(), path)(TOKENS))


def test_a_plain_file_makes_a_quantized_model_plain(tmp_path):
    model, plain = saved_model(tmp_path / "a"), TinyLM()
    save(plain, tmp_path / "a")
    assert quantized_names(load(model, tmp_path / "a")) == []
    assert torch.equal(model(TOKENS), plain(TOKENS))


def test_odd_buffers_round_trip(tmp_path):
    def build(base):
        module = nn.Module()
        buffers = (
            base,
            base[1],
            base.T,
            base[:0],
            base[1:2, 1],
            base > 0,
            torch.complex(base, base).conj(),
        )
        for index, buffer in enumerate(buffers):
            module.register_buffer(f"é {index}", buffer)
        return module

    original = build(torch.randn(3, 4))
    save(original, tmp_path / "a")
    loaded = load(build(torch.empty(3, 4, device="meta")), tmp_path / "a")
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_the_model_does_not_depend_on_the_file_afterwards(path):
    with torch.device("meta"):
        model = load(TinyLM(), path)
    expected = model(TOKENS)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(model(TOKENS), expected)


def test_a_loader_that_does_not_know_the_format_raises(path):
    with pytest.raises(RuntimeError, match=r"size mismatch for out\.weight"):
        TinyLM().load_state_dict(safetensors.torch.load_file(path), strict=False)


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(path, fraction):
    data = path.read_bytes()
    path.with_name("cut").write_bytes(data[: int(len(data) * fraction)])
    assert_refused(path.with_name("cut"), "truncated")


@given(st.integers(0, 1 << 20), st.integers(0, 7))
def test_any_flipped_bit_is_refused(path, position, bit):
    data = bytearray(path.read_bytes())
    data[position % len(data)] ^= 1 << bit
    path.with_name("flipped").write_bytes(data)
    assert_refused(path.with_name("flipped"), "load: cannot use")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, entries: entries["out.weight"][:1].add_(1), "checksum"),
        (lambda manifest, entries: entries.pop("steps"), "checksum"),
        (lambda manifest, entries: manifest["aliases"].clear(), "checksum"),
        (lambda manifest, entries: manifest.update(version=3), "version 3, which is newer"),
        (lambda manifest, entries: manifest.update(version="1"), "no format version"),
        (lambda manifest, entries: manifest.pop("sha256"), "no sha256"),
    ],
)
def test_an_altered_or_newer_file_is_refused(path, change, message):
    rewrite(path, change)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("shape", [1 << 40, 41], "is not .* bytes"),
        ("shape", [0, 1 << 70], "layout"),
        ("shape", [-32, -41], "layout"),
        ("shape", None, "layout"),
        ("dtype", "int8", "layout"),
        ("scheme", "nf4", "Unknown scheme"),
        ("scheme", "fp8", "is not .* bytes"),
    ],
)
def test_a_faulty_writers_file_is_refused_despite_its_checksum(path, field, value, message):
    rewrite(path, lambda m, _: m["quantized"]["out.weight"].update({field: value}), sign=True)
    assert_refused(path, message)


def test_other_files_are_named_for_what_they_are(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "plain")
    assert_refused(tmp_path / "plain", "not written by fewbits")
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    assert_refused(tmp_path / "pickle", "not a safetensors file")
    with pytest.raises(FileNotFoundError, match="no file"):
        load(TinyLM(), tmp_path / "absent")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        load(TinyLM(), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: setattr(m, "out", nn.Linear(40, 32, False)),
            r"\(32, 41\) in the file and \(32, 40\)",
        ),
        (lambda m: setattr(m, "extra", nn.Linear(2, 2)), "'extra.weight' is missing from the file"),
        (lambda m: delattr(m, "out"), "'out.weight' is in the file but not in the model"),
        (lambda m: setattr(m, "steps", torch.tensor(1.0)), "'steps' is torch.int64 in the file"),
        (lambda m: setattr(m.out, "weight", m.layers[2].weight), "tied .* only in the model"),
        (
            lambda m: setattr(m, "mask", torch.ones(1, device="meta")),
            "'mask' is on the meta device",
        ),
    ],
)
def test_a_mismatched_model_is_refused(path, change, message):
    model = TinyLM()
    change(model)
    assert_refused(path, message, model)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(entries, target, metadata):
        target.write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(tensor_file, "save_file", disk_full)
    with pytest.raises(OSError, match="No space"):
        save(TinyLM(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_save_follows_links_and_keeps_permissions(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save(TinyLM(), link)
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, quantized_names(load(TinyLM(), path))) == (0o640, [])


def test_what_cannot_be_saved_is_named(tmp_path):
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    for module, message in [
        (nn.Linear(2, 2, device="meta"), "'0.weight' is on the meta device"),
        (Stateful(), "'0' has state beside its tensors"),
        (QuantizedLinear(8, 8), "'0' has state beside its tensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(nn.Sequential(module), tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        save(TinyLM(), tmp_path / "absent" / "a")
    assert list(tmp_path.iterdir()) == []


def test_a_lazy_module_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="'weight' is lazy"):
        save(nn.LazyLinear(2), tmp_path / "file")
