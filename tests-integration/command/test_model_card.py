"""The folder's model card, as the hub's own library and a Markdown parser read it."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny_models import build, saved

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import save_pretrained
from fewbits.fp_quant.hf._export.card import hub_name, write_card

SOURCE = "---\nlicense: mit\nlanguage:\n- no\nbase_model: some/ancestor\n---\n# Zürich\n"
CACHED = Path("hub", "models--some--model", "snapshots", "abc123")


@pytest.fixture(autouse=True)
def plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("llama", CACHED)
    (CACHED / "README.md").write_text(SOURCE, "utf-8")


def convert(source, out, *options):
    assert main(["convert", str(source), out, "--quiet", *options]) == 0
    return ModelCard.load(Path(out, "README.md"))


def test_it_names_the_base_the_schemes_and_the_options_and_no_path(tmp_path):
    (tmp_path / "private.txt").write_text("Pack my box with five dozen liquor jugs. " * 3)
    options = "--scheme=mlp=fp8", "--scheme=nvfp4", "--skip=o_proj", "--activations=fp8"
    options += f"--calibrate={tmp_path / 'private.txt'}", "--windows=2"
    card = convert(tmp_path / CACHED, "out", *options)
    data = card.data.to_dict()
    assert (data["base_model"], data["base_model_relation"]) == ("some/model", "quantized")
    assert (data["license"], data["language"]) == ("mit", ["no"])
    assert "| nvfp4 with fp8 activations | 3 |" in card.text
    assert (
        "--scheme mlp=fp8 --scheme nvfp4 --skip o_proj --activations fp8 --calibrate" in card.text
    )
    assert not any(word in card.content for word in (tmp_path.name, "private", "abc123"))
    assert Path("out/README.original.md").read_text("utf-8") == SOURCE
    assert convert(CACHED, "again", *options).content == card.content


def test_a_change_of_format_keeps_the_base_and_the_earlier_options():
    convert(CACHED, "first", "--scheme=mxfp4")
    card = convert("first", "second", "--format=compressed-tensors")
    assert (card.data.base_model, card.data.license) == ("some/model", "mit")
    assert card.text.index("--scheme mxfp4") < card.text.index("--format compressed-tensors")
    assert Path("second/README.original.md").read_text("utf-8") == SOURCE


def test_a_local_folder_is_no_base_model():
    shutil.copytree(CACHED, "mine/tuned")
    card = convert("mine/tuned", "out")
    assert card.data.base_model is None
    assert "tuned" not in card.content
    assert hub_name("theirs/tuned") == "theirs/tuned"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_the_sources_card_gives_the_same_however_it_was_saved(encoding, newline):
    cards = []
    for data in SOURCE.encode(), SOURCE.replace("\n", newline).encode(encoding):
        Path("README.md").write_bytes(data)
        write_card(Path(), "some/model", "fewbits", ["fp8"], "options")
        cards.append(Path("README.md").read_bytes())
    assert cards[0] == cards[1]


@pytest.mark.parametrize(
    "text", ["", "---\n[\n---\n", "---\n- a\n---\n", "---\nlicense: {a: b}\n---"]
)
def test_a_damaged_card_only_loses_its_settings(text):
    (CACHED / "README.md").write_text(text)
    assert convert(CACHED, "out").data.license is None


def test_users_text_stays_text():
    options = "--skip '<img src=x>\n---\n```\n# [a](b) \x1b\u2028 *{{c}}*'"
    write_card(Path(), "<b>/x", "fewbits", ["fp8"], options)
    card = ModelCard.load("README.md")
    assert card.data["fewbits_options"] == [options]
    tokens = MarkdownIt().parse(card.text)
    assert [token.type for token in tokens if "img" in token.content] == ["code_block"]
    assert "<b>" not in card.content


def test_the_tokenizer_the_template_the_processor_and_the_generation_config_travel():
    names = "chat_template.jinja", "additional_chat_templates/tools.jinja", "processor_config.json"
    names += "preprocessor_config.json", "tokenizer.model.v3", "qformer_tokenizer/vocab.txt"
    for name in names:
        (CACHED / name).parent.mkdir(exist_ok=True)
        (CACHED / name).write_text(f'{{"file": "{name}"}}')
    convert(CACHED, "out", "--format=compressed-tensors")
    for name in *names, "tokenizer.json", "generation_config.json":
        assert Path("out", name).read_bytes() == (CACHED / name).read_bytes()


def test_save_pretrained_writes_one_too():
    model = build("llama")
    model.name_or_path = "some/model"
    quantize_model(model, "fp8", progress=False)
    save_pretrained(model, "out")
    card = ModelCard.load("out/README.md")
    assert card.data.base_model == "some/model"
    assert "| fp8 | 7 |" in card.text
