"""A language model answers in bf16 and in 4 bits: rounded, calibrated, and with int8 activations.

It prints the size, speed, KL divergence and perplexity of each.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from fewbits.fp_quant import Scheme, quantize_model, set_activations
from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._cli.data.windows import python_manual, windows_of
from fewbits.fp_quant._cli.measures import seconds_per_token, size_of
from fewbits.fp_quant._quality.evaluate import evaluate_all
from fewbits.fp_quant.hf import fast_decoding

# Other parts of Python's manual than those that are scored.
CALIBRATION = "assignment", "calls", "comparisons", "import", "formatstrings", "debugger"


def in_fp32(model: Any) -> Any:
    return copy.deepcopy(model).float()


def calibrated(dense: Any, rounded: Any, scheme: Scheme, windows: torch.Tensor) -> Any:
    """It calibrates in fp32, which most CPUs multiply faster than bf16."""
    quantize_model(wide := in_fp32(dense), scheme, calibration=windows.split(1))
    model = copy.deepcopy(rounded)
    model.load_state_dict({name: each.bfloat16() for name, each in wide.state_dict().items()})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", default="nvfp4")
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument(
        "--text", type=read_text, metavar="FILE", help="to score (default: Python's manual)"
    )
    parser.add_argument(
        "--windows", type=int, default=8, help="of 512 tokens, to calibrate on; 0 only rounds"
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
    models: dict[str, Any] = {"bf16": dense, (name := str(scheme)): packed}
    if options.windows > 0:
        samples = windows_of(
            "".join(map(topics.__getitem__, CALIBRATION)), tokenizer, options.windows
        )
        models[name := f"{name}+GPTQ"] = calibrated(dense, packed, scheme, samples)
    set_activations(models.setdefault(f"{name}+int8", copy.deepcopy(models[name])), "int8")

    question = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer(question).input_ids])
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    quantized = torch.nn.ModuleList([*models.values()][1:])
    with torch.inference_mode(), fast_decoding(quantized, exact=False) as served:
        for name, model in models.items():
            print(f"\n[{name}] {options.prompt}")
            model.generate(prompt, max_new_tokens=80, do_sample=False, streamer=streamer)
        threads = torch.get_num_threads()
        print(f"\nMeasuring on {threads} threads, quality on {windows.numel()} tokens")
        rounds = [{n: seconds_per_token(m, prompt) for n, m in models.items()} for _ in range(3)]
    if served.reason:
        print(f"A token was not one native call, because {served.reason}.")
    wide = list(map(in_fp32, models.values()))  # so that only the quantization differs
    scores = evaluate_all(wide[0], wide, windows.split(1))
    print(f"{'':20}{'size':>9}{'tokens/s':>11}{'KL':>8}{'perplexity':>13}")
    for (name, model), score in zip(models.items(), scores, strict=True):
        speed = 1 / statistics.median(times[name] for times in rounds)
        megabytes = size_of(model) / 1e6
        print(f"{name:20}{megabytes:6.0f} MB{speed:11.1f}{score.kl:8.3f}{score.perplexity:13.2f}")


if __name__ == "__main__":
    main()
