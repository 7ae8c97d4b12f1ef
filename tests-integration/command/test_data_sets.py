"""Data sets and chats become the same tokens as the plain text that they hold."""

import argparse
import gzip
import json
from pathlib import Path

import datasets
import pytest
import torch
from tiny_models import build, tokenizer

from fewbits.fp_quant._cli.data import files as data
from fewbits.fp_quant._cli.data import windows as text
from fewbits.fp_quant._cli.data.files import read_test_text, read_text

TEXTS = ["How vexingly quick", "", "daft zebras jump!"]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
TYPED = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
PARTS = "{% for p in m.content %}{{ p.text }}{% endfor %}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def decoded(records, template=None):
    own = tokenizer()
    own.chat_template = template
    return own.decode(text.windows_of(records, own, 1)[0])


def write_lines(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{json.dumps(each)}\n" for each in records))


def test_every_container_gives_the_same_text(monkeypatch):
    rows = datasets.Dataset.from_dict({"id": [1, 2, 3], "text": TEXTS})
    rows.to_parquet("plain.parquet")
    Path("plain.parquet").rename("a[1].parquet")
    rows.to_csv("a.csv")
    rows.save_to_disk("saved")
    write_lines("large.jsonl", rows)
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("large.jsonl").read_bytes()))
    monkeypatch.setattr(data, "MAX_TEXT_BYTES", 10)
    for name in "a[1].parquet", "a.csv:column=text", "saved", "a.jsonl.gz", "large.jsonl":
        assert decoded(read_text(name)) == "How vexingly quick\n\ndaft zebras jump!", name


def test_a_table_of_text_keeps_cells_that_look_like_missing_values():
    for name, separator in ("a.csv", ","), ("a.tsv", "\t"):
        Path(name).write_text("id,text\n1,NA\n2,\n3,null\n".replace(",", separator))
        assert decoded(read_text(f"{name}:column=text")) == "NA\n\nnull"


def test_calibration_and_evaluation_take_different_splits():
    for split in "train", "test", "validation":
        write_lines(f"set/{split}.jsonl", [{"text": split}])
    assert decoded(read_text("set")) == "train"
    assert decoded(read_test_text("set")) == "test"
    assert decoded(read_text("set:split=validation")) == "validation"
    with pytest.raises(argparse.ArgumentTypeError, match=r"splits \['train', .*:split=NAME"):
        read_text("set:split=dev")


def test_a_subset_can_be_named():
    for name in "one", "two":
        write_lines(f"set/{name}.jsonl", [{"body": name}])
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("one", "two")]
    Path("set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert decoded(read_text("set:subset=two:column=body")) == "two"
    with pytest.raises(argparse.ArgumentTypeError, match=":subset=NAME"):
        read_text("set")
    with pytest.raises(argparse.ArgumentTypeError, match=r"set: row 1 .* keys \['body'\]"):
        read_text("set:subset=one")


def test_only_a_name_goes_to_the_hub(monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *name, **_: asked.append(name) or {"all": [{"text": "Hi"}]}
    )
    assert decoded(read_text("owner/set:subset=en")) == "Hi"
    Path("here").mkdir()
    for name in "notes", "data/notes.txt", "here/notes":
        with pytest.raises(argparse.ArgumentTypeError, match="No such file"):
            read_text(name)
    assert asked == [("owner/set", "en")]


def test_a_damaged_table_is_named():
    Path("a.parquet").write_text("not a table")
    with pytest.raises(argparse.ArgumentTypeError, match=r"a\.parquet: .*Parquet"):
        read_text("a.parquet")


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ m.content }}", PARTS)])
@pytest.mark.parametrize("messages", [CHAT, TYPED])
def test_chats_go_through_the_template(template, messages):
    write_lines("a.jsonl", [{"messages": messages}] * 2)
    datasets.Dataset.from_list([{"messages": messages}] * 2).to_parquet("a.parquet")
    for name in "a.jsonl", "a.parquet":
        assert decoded(read_text(name), template) == "[user]Why?<end>[assistant]So.<end>" * 2


def test_a_template_that_fails_or_is_missing_is_reported():
    write_lines("a.jsonl", [{"messages": CHAT}])
    with pytest.raises(ValueError, match=r"cannot render line 1: .*roles must alternate"):
        decoded(read_text("a.jsonl"), "{{ raise_exception('roles must alternate') }}")
    with pytest.warns(UserWarning, match="no chat template"):
        assert decoded(read_text("a.jsonl")) == "Why?\n\nSo.\n\n"


def test_a_long_text_is_tokenized_in_pieces_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(text, "_PIECE", 20)
    long = "daft zebras jump " * 9 + "x" * 50
    expected = tokenizer()(f"{long}\n\n{long}").input_ids[:400]
    assert text.windows_of([long, long], tokenizer(), 99, 10).flatten().tolist() == expected


def test_a_model_writes_the_same_samples_of_its_whole_distribution():
    model, state = build("llama"), torch.get_rng_state()
    model.generation_config.update(top_k=1, eos_token_id=list(range(50)), repetition_penalty=2.0)
    windows = text.written_windows(model, tokenizer(), 33, quiet=True)
    assert torch.equal(state, torch.get_rng_state())
    assert model.generation_config.top_k == 1
    torch.manual_seed(1)
    assert torch.equal(windows, text.written_windows(model, tokenizer(), 33, quiet=True))
    assert (windows.shape, len(windows.unique(dim=0)), len(windows.unique())) == ((33, 48), 33, 99)
