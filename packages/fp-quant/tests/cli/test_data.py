"""Text and JSON, as people save them."""

import argparse
import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.fp_quant._cli.data import files as reading
from fewbits.fp_quant._cli.data.files import read_text

TEXT = "Zürich lies on a lake.\n\nIt is the largest city in Switzerland.\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
NEWLINES = ["\n", "\r\n", "\r"]
RECORDS = st.text(st.characters(codec="utf-8", exclude_characters="\r")).filter(str.strip)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", NEWLINES)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


@settings(max_examples=50)
@given(
    st.lists(RECORDS, min_size=1, max_size=4),
    st.sampled_from(ENCODINGS),
    st.sampled_from(NEWLINES),
    st.sampled_from(["\n", "\n\n", " \n\t\n", "\n\ufeff"]),
    st.sampled_from(["data.jsonl", "data.txt"]),
    st.booleans(),
)
def test_json_lines_give_their_texts(tmp_path, texts, encoding, newline, gap, name, escaped):
    lines = [json.dumps({"id": 1, "text": each}, ensure_ascii=escaped) for each in texts]
    (tmp_path / name).write_text(gap + gap.join(lines), encoding, newline=newline)
    assert read_text(tmp_path / name) == "\n\n".join(texts)


def test_json_lines_may_be_strings_with_line_separators(tmp_path):
    (tmp_path / "a.JSONL").write_text('"one\u2028two"\n""\n"three\\r\\n"', "utf-8")
    assert read_text(tmp_path / "a.JSONL") == "one\u2028two\n\nthree\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_its_texts(tmp_path, encoding, indent):
    records = json.dumps([{"text": "Zürich"}, "Bern"], indent=indent, ensure_ascii=False)
    (tmp_path / "a.json").write_text(records, encoding, newline="\r\n")
    assert read_text(tmp_path / "a.json") == "Zürich\n\nBern"


def test_records_may_span_lines_as_jq_prints_them(tmp_path):
    (tmp_path / "a.json").write_text('{\n  "text": "a"\n}\n{\n  "text": "b"\n}\n')
    assert read_text(tmp_path / "a.json") == "a\n\nb"


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", TEXT), ("a", TEXT), ("a.jsonl", '"2024-01-01"\n"two"')]
)
def test_compression_changes_nothing(tmp_path, suffix, codec, name, text):
    (tmp_path / name).write_text(text, "utf-16", newline="\r\n")
    data, packed = codec.compress((tmp_path / name).read_bytes()), tmp_path / (name + suffix)
    packed.write_bytes(data)
    assert read_text(packed) == read_text(tmp_path / name)
    packed.write_bytes(data[:-9])
    with pytest.raises(argparse.ArgumentTypeError, match="ended before"):
        read_text(packed)


def test_columns_can_be_named_and_joined(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "q": "Why?", "hint": "", "a": "So."}')
    assert read_text(f"{tmp_path}/a.jsonl:column=a") == "So."
    assert read_text(f"{tmp_path}/a.jsonl:column=q,hint,a") == "Why?\nSo."
    with pytest.raises(argparse.ArgumentTypeError, match="line 1 must have 'b'"):
        read_text(f"{tmp_path}/a.jsonl:column=b")


CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
TYPED = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
SHARE_GPT = [{"from": "Human", "value": "Why?"}, {"from": "gpt", "value": "So."}]


@pytest.mark.parametrize(
    "record", [{"messages": CHAT}, {"messages": TYPED}, {"conversations": SHARE_GPT}, CHAT]
)
@pytest.mark.parametrize("count", [1, 2])
def test_every_form_of_a_chat_gives_the_same_messages(tmp_path, record, count):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * count, "utf-16")
    (tmp_path / "a.json").write_text(json.dumps([record] * count, indent=1))
    for name in "a.jsonl", "a.json":
        assert [chat.messages for chat in read_text(tmp_path / name)] == [CHAT] * count


def test_a_chat_and_its_tools_may_be_json_in_a_string(tmp_path):
    tools = [{"name": "search"}]
    records = {"messages": json.dumps(CHAT), "tools": json.dumps(tools)}, {"conversation": "[1]"}
    (tmp_path / "a.json").write_text(json.dumps([*records, {"text": json.dumps(CHAT)}]))
    assert read_text(tmp_path / "a.json") == [(CHAT, tools, "item 1"), "[1]", json.dumps(CHAT)]


def test_images_in_a_chat_are_left_out_with_a_warning(tmp_path):
    content = [{"type": "image", "url": "a.png"}, {"type": "text", "text": "Why?"}]
    (tmp_path / "a.json").write_text(json.dumps([{"role": "user", "content": content}]))
    with pytest.warns(UserWarning, match="'image' are left out"):
        assert read_text(tmp_path / "a.json")[0].messages == CHAT[:1]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", TEXT.encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "save it as UTF-8"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3 is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}', r"line 1 .* keys \['prompt'\]"),
        ("a.jsonl", b'{"text": null}', "no text"),
        ("a.jsonl", b'"\\ud83d"', "surrogate"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"\n]', "line 1 is not JSON .* line 4 column 1"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', r"item 2 .* keys \['body'\].*:column=NAME"),
        ("a.json", b"[]", "no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2 must be a string or a list"),
        ("a.jsonl", b'{"messages": ["a"]}', 'line 1 .* no "role"'),
        ("a.jsonl", b'{"messages": [{"role": "user", "text": "a"}]}', 'line 1 .* no "content"'),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": 5}]}', "line 1 has the content 5"),
    ],
    ids=range(15),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(argparse.ArgumentTypeError, match=cause):
        read_text(tmp_path / name)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(reading.MAX_TEXT_BYTES + 1)
    with pytest.raises(argparse.ArgumentTypeError, match="over 64 MiB"):
        read_text(tmp_path / "text")
