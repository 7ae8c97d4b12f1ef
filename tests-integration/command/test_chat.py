"""fewbits-quant chat, against generate() run on the whole conversation without a kept cache."""

import io
import json
import os
import signal
import sys

import pytest
import torch
import transformers as hf
from tiny_models import CHAT_TEMPLATE, tokenizer

from fewbits.fp_quant._cli import chat as chat_module
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import load_pretrained

LINES = ["Why?", "Who is it?", "And then?"]
# As the templates of reasoning models do, it drops a part of each earlier answer.
SHORTENING = CHAT_TEMPLATE.replace("m.content", "m.content[: 3 if m.role == 'assistant' else 99]")
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SIZES |= {"eos_token_id": None, "pad_token_id": None, "max_position_embeddings": 256}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
LONG_ROPE |= {"original_max_position_embeddings": 40, "rope_theta": 1e4, "factor": 6.4}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES),
    "short": hf.LlamaConfig(**SIZES | {"max_position_embeddings": 64}),
    "wide window": hf.MistralConfig(**SIZES, sliding_window=200),
    "full window": hf.MistralConfig(**SIZES, sliding_window=12),
    "recurrent": hf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"]),
    "longrope": hf.LlamaConfig(**SIZES, rope_parameters=LONG_ROPE),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(kind="llama", template=CHAT_TEMPLATE, **generation):
        torch.manual_seed(0)
        model, words = hf.AutoModelForCausalLM.from_config(CONFIGS[kind]), tokenizer()
        model.generation_config.update(**{"suppress_tokens": [0, 1, 2, 3]} | generation)
        model.save_pretrained("plain")
        words.chat_template = template
        words.save_pretrained("plain")
        assert main(["convert", "plain", "model", "--quiet"]) == 0

    monkeypatch.chdir(tmp_path)
    return save


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(*options, lines=LINES, code=0):
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        capsys.readouterr()
        assert main(["chat", "model", "--max-tokens=8", "--quiet", *options]) == code
        out, run.errors = capsys.readouterr()
        return json.loads(out) if "--json" in options else out

    return run


def answer_to(messages, **options):
    words = hf.AutoTokenizer.from_pretrained("model")
    inputs = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = load_pretrained("model").generate(inputs.input_ids, **{"max_new_tokens": 8} | options)
    return words.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def assert_answers_are_generates(messages):
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            assert message["content"] == answer_to(messages[:index])


@pytest.mark.parametrize(
    ("kind", "template", "cached"),
    [
        ("llama", CHAT_TEMPLATE, [0, 27, 62]),
        ("llama", SHORTENING, [0, 23, 53]),
        ("wide window", SHORTENING, [0, 23, 53]),
        ("full window", CHAT_TEMPLATE, [0, 27, 62]),
        ("full window", SHORTENING, [0, 0, 0]),
        ("recurrent", CHAT_TEMPLATE, [0, 27, 62]),
        ("recurrent", SHORTENING, [0, 0, 0]),
        ("longrope", CHAT_TEMPLATE, [0, 0, 62]),
    ],
    ids=lambda value: {CHAT_TEMPLATE: "appending", SHORTENING: "shortening"}.get(str(value)),
)
def test_the_cache_is_kept_where_it_is_right(save, chat, kind, template, cached):
    save(kind, template)
    result = chat("--json")
    assert [message["content"] for message in result["messages"][::2]] == LINES
    assert_answers_are_generates(result["messages"])
    assert [turn["cached_tokens"] for turn in result["turns"]] == cached


def test_the_model_reads_only_what_is_new(save, chat):
    save(use_cache=False)
    read = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            read.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        last = chat("--json")["turns"][-1]
    assert sum(read) == last["prompt_tokens"] + last["new_tokens"] - 1


def test_each_answer_is_one_streamed_line_whatever_the_pipes_encoding(save, chat):
    save()
    messages = chat("--json", "--system=Be brief.")["messages"]
    assert messages[0] == {"role": "system", "content": "Be brief."}
    assert_answers_are_generates(messages)
    expected = "".join(message["content"] + "\n" for message in messages[2::2])
    assert chat("--system=Be brief.", "--exact") == expected
    for encoding, end in ("utf-8", "\n \n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"):
        assert chat("--system=Be brief.", lines=end.join(LINES).encode(encoding)) == expected
    assert chat.errors.count("cut off after 8 tokens by --max-tokens") == 3
    for data in b"caf\xe9\n", "Why?".encode("utf-16-le"):
        assert chat(lines=data, code=1) == ""
        assert "must be UTF-8 text" in chat.errors


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 3.0, "top_k": 4}, {"top_p": 0.3}, {"min_p": 0.6}]
)
def test_sampling_starts_from_the_models_settings(save, chat, options):
    save(do_sample=True, temperature=2.0)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    out = chat("--seed=7", "--repetition-penalty=1.5", *flags, lines=["Why?"])
    torch.manual_seed(7)
    question = [{"role": "user", "content": "Why?"}]
    assert out == answer_to(question, repetition_penalty=1.5, **options) + "\n"
    greedy = chat("--temperature=0", *flags[1:], lines=["Why?"])
    assert out != greedy == answer_to(question, do_sample=False) + "\n"


@pytest.mark.parametrize("flag", ["--top-p=2", "--top-k=-1", "--seed=x", "--repetition-penalty=0"])
def test_a_bad_value_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chat", "model", flag])
    assert "must be" in capsys.readouterr().err


@pytest.fixture
def foreground():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("foreground")
def test_ctrl_c_ends_an_answer_but_not_the_conversation(save, chat, monkeypatch):
    save()
    put, calls = chat_module.Printer.put, []

    def interrupting(printer, tokens):
        calls.append(put(printer, tokens))
        if len(calls) == 4:  # the prompt and three tokens
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(chat_module.Printer, "put", interrupting)
    first, second = chat(lines=LINES[:2]).split("\n")[:-1]
    roles = ["user", "assistant", "user"]
    texts = zip(roles, [LINES[0], first, LINES[1]], strict=True)
    messages = [{"role": role, "content": text} for role, text in texts]
    assert len(first) in (3, 4)
    assert answer_to(messages[:1]).startswith(first)
    assert second == answer_to(messages)


def test_a_terminal_survives_ctrl_c_and_a_message_that_is_too_long(save, monkeypatch, capsys):
    save("short")
    typed = iter([KeyboardInterrupt, "x" * 64, "Why?", EOFError])

    def type_next(prompt):
        if isinstance(line := next(typed), str):
            return line
        raise line

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr("builtins.input", type_next)
    capsys.readouterr()
    assert main(["chat", "model", "--max-tokens=8", "--exact", "--quiet"]) == 0
    out, errors = capsys.readouterr()
    assert out == answer_to([{"role": "user", "content": "Why?"}]) + "\n"
    assert "context is 64. It is left out." in errors


def test_past_the_context_the_oldest_turns_are_left_out(save, chat):
    save("short")
    result = chat("--json", "--system=Hi")
    messages = result["messages"]
    assert messages[-1]["content"] == answer_to([messages[0], messages[-2]])
    assert all(turn["prompt_tokens"] + turn["new_tokens"] <= 64 for turn in result["turns"])
    assert "no longer sees its first 4 messages" in chat.errors
    assert len(chat(lines=["x" * 45])) == 3 + 1
    assert "by the end of the context" in chat.errors
    chat(lines=["x" * 48], code=1)
    assert "has 64 tokens with its template, but the model's context is 64" in chat.errors


def test_control_characters_do_not_reach_the_terminal(save, chat):
    save(suppress_tokens=[token for token in range(99) if token != 3])
    assert chat(lines=["Why?"]) == "\\x1b" * 8 + "\n"


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "has no chat template"), ("{{ raise_exception('No\x1b') }}", "failed: No\\x1b")],
)
def test_a_missing_or_failing_template_is_named(save, chat, template, cause):
    save(template=template)
    assert chat(code=1) == ""
    assert cause in chat.errors
