"""What examples/train_llama.py does before it needs other ranks."""

import importlib
from pathlib import Path

import pytest
import torch

from fewbits.dtype_guard import audit
from fewbits.meta_init import is_on_meta_device, materialize_module

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="the example needs torch 2.8")

TEXT = "Zürich lies on a lake.\nIt is a city in Switzerland.\n" * 20


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.setenv("WORLD_SIZE", "4")
    return importlib.import_module("train_llama")


@pytest.fixture
def parse(example, tmp_path):
    return lambda *options: example.parse("", ["--out", str(tmp_path), *map(str, options)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_it_was_saved(parse, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert parse("--text", tmp_path / "text").text == TEXT.rstrip().encode()


@pytest.mark.parametrize(
    "text",
    [TEXT.rstrip(), TEXT + "\n\n", TEXT.replace("ü", "u\u0308")],
    ids=["no-newline", "blank-lines", "nfd"],
)
def test_last_line_ends_and_split_accents_change_nothing(parse, tmp_path, text):
    (tmp_path / "text").write_text(text, "utf-8")
    assert parse("--text", tmp_path / "text").text == TEXT.rstrip().encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("latin-1"), "save it as UTF-8"),
        (TEXT.encode() + bytes(4), "NUL characters"),
        (b"", "must hold 650 bytes or more"),
    ],
    ids=["latin-1", "binary", "empty"],
)
def test_a_file_that_is_no_usable_text_is_refused(parse, tmp_path, capsys, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        parse("--text", tmp_path / "text")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [
        "--tp=3",
        "--batch=5",
        "--width=96",
        "--lr=nan",
        "--timeout=0",
        "--dropout=1",
        "--prompt=",
        "--recipe=fp5",
    ],
)
def test_a_bad_option_is_named(parse, capsys, option):
    with pytest.raises(SystemExit):
        parse(option)
    assert option.partition("=")[0] in capsys.readouterr().err.partition("error:")[2]


def test_the_model_is_deferred_and_its_rotary_frequencies_survive_a_cast(example, parse):
    model = example.deferred_llama(parse())
    assert is_on_meta_device(model)
    materialize_module(model.bfloat16())
    assert (model.dtype, model.model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
    assert audit(model) == []
