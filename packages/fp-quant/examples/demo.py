"""A language model answers in bf16, in 4 bits, and in 4 bits with int8 activations.

It prints the size, speed and perplexity of each.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from typing import Any

import torch
import transformers

from fewbits.fp_quant import Scheme, evaluate, quantize_model, set_activations
from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._cli.data.windows import python_manual, windows_of
from fewbits.fp_quant._cli.measures import seconds_per_token, size_of
from fewbits.fp_quant.hf import fast_decoding


def perplexity(model: Any, windows: torch.Tensor) -> float:
    """In fp32, so that only the quantization differs between models."""
    return evaluate(wide := copy.deepcopy(model).float(), wide, windows.split(1)).perplexity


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
    try:
        windows = windows_of(options.text or python_manual(), tokenizer, 4)
    except ValueError as error:
        parser.error(str(error))
    dense = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    quantize_model(packed := copy.deepcopy(dense), scheme)
    set_activations(rounding := copy.deepcopy(packed), "int8")
    models: dict[str, Any] = {"bf16": dense, str(scheme): packed, f"{scheme}+int8": rounding}

    question = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer(question).input_ids])
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    both = torch.nn.ModuleList([packed, rounding])
    with torch.inference_mode(), fast_decoding(both, exact=False) as served:
        for name, model in models.items():
            print(f"\n[{name}] {options.prompt}")
            model.generate(prompt, max_new_tokens=80, do_sample=False, streamer=streamer)
        threads = torch.get_num_threads()
        print(f"\nMeasuring on {threads} threads, perplexity on {windows.numel()} tokens")
        rounds = [{n: seconds_per_token(m, prompt) for n, m in models.items()} for _ in range(3)]
    if served.reason:
        print(f"A token was not one native call, because {served.reason}.")
    print(f"{'':12}{'size':>9}{'tokens/s':>11}{'perplexity':>13}")
    for name, model in models.items():
        speed = 1 / statistics.median(times[name] for times in rounds)
        megabytes = size_of(model) / 1e6
        print(f"{name:12}{megabytes:6.0f} MB{speed:11.1f}{perplexity(model, windows):13.2f}")


if __name__ == "__main__":
    main()
