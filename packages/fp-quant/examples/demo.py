"""A language model answers in bf16 and in 4 bits, with its size, speed and perplexity in each."""

from __future__ import annotations

import argparse
import codecs
import copy
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from fewbits.fp_quant import QuantizedTensor, Scheme, quantize_model

WINDOW = 512
MAX_TEXT_BYTES = 64 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark, with any line ends."""
    try:
        with Path(name).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise ValueError(f"it is over {MAX_TEXT_BYTES >> 20} MiB; only its start is needed")
        text = data.decode(next((e for m, e in _MARKS.items() if data.startswith(m)), "utf-8-sig"))
        if "\0" in text:
            raise ValueError("it holds NUL characters; save it as UTF-8 text")
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}; save it as UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def windows_of(text: str, tokenizer: Any, count: int) -> torch.Tensor:
    """The text's first ``count`` whole windows of tokens, or one short one."""
    tokens = tokenizer(text[: 64 * count * WINDOW], verbose=False).input_ids[: count * WINDOW]
    if len(tokens) < 2:
        raise SystemExit("The text needs at least two tokens to have a perplexity.")
    width = min(len(tokens), WINDOW)
    return torch.tensor(tokens[: len(tokens) // width * width]).view(-1, width)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """With fp32 activations, so that only the weights differ between models."""
    wide = copy.deepcopy(model).float()
    return float(
        torch.stack([wide(row[None], labels=row[None]).loss for row in windows]).mean().exp()
    )


class TokenClock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def seconds_per_token(model: Any, prompt: torch.Tensor, tokens: int = 24) -> float:
    """Decoding alone: the clock starts at the first new token, after the prompt."""
    clock = TokenClock()
    model.generate(
        prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=clock
    )
    return (clock.times[-1] - clock.times[1]) / (tokens - 1)


def size_of(model: torch.nn.Module) -> int:
    return sum(
        p.packed_nbytes if isinstance(p, QuantizedTensor) else p.nbytes for p in model.parameters()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", default="nvfp4")
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument(
        "--text", type=read_text, metavar="FILE", help="for perplexity (default: Python's manual)"
    )
    options = parser.parse_args()
    try:
        scheme = Scheme.parse(options.scheme)
    except ValueError as error:
        parser.error(str(error))

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    text = topics["execmodel"] + topics["types"] if options.text is None else options.text
    windows = windows_of(text, tokenizer, 4)
    dense = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    models: dict[str, Any] = {"bf16": dense, str(scheme): copy.deepcopy(dense)}
    quantize_model(models[str(scheme)], scheme)

    question = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer(question).input_ids])
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    for name, model in models.items():
        print(f"\n[{name}] {options.prompt}")
        model.generate(prompt, max_new_tokens=80, do_sample=False, streamer=streamer)

    print(
        f"\nMeasuring on {torch.get_num_threads()} threads, perplexity on {windows.numel()} tokens"
    )
    rounds = [{name: seconds_per_token(m, prompt) for name, m in models.items()} for _ in range(3)]
    print(f"{'':12}{'size':>9}{'tokens/s':>11}{'perplexity':>13}")
    for name, model in models.items():
        speed = 1 / statistics.median(times[name] for times in rounds)
        megabytes = size_of(model) / 1e6
        print(f"{name:12}{megabytes:6.0f} MB{speed:11.1f}{perplexity(model, windows):13.2f}")


if __name__ == "__main__":
    main()
