"""The command line's grammar and help."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import torch

from fewbits.kernels import Activations, Scheme

from .._io.folder.writer import SHARD_BYTES
from .._validation import parse_object
from .data.files import read_test_text, read_text
from .data.windows import DISTILLED_WINDOWS, OWN_TEXT, WINDOW, WINDOWS

_SCHEMES = "nvfp4, mxfp4, mxfp6, mxfp6-e3m2, mxfp8, fp8, fp8-tensor or fp8-block"
_TEXT = "text, JSON or Parquet file, or data set (:column=, :split= or :subset= may follow it)"
_MODEL = "a folder, or a name on the Hugging Face hub"
_EXAMPLES = """examples:
  fewbits-quant compare HuggingFaceTB/SmolLM2-135M-Instruct
  fewbits-quant convert HuggingFaceTB/SmolLM2-135M-Instruct smol --scheme nvfp4
  fewbits-quant eval HuggingFaceTB/SmolLM2-135M-Instruct smol
  fewbits-quant inspect smol
  fewbits-quant generate smol "What is gravity?"
  fewbits-quant chat smol
  fewbits-quant serve smol

exit codes: 0 done, 1 failed, 2 bad arguments or text file, 128 + N ended by signal N"""


def _scheme(text: str) -> Scheme:
    try:
        return Scheme.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rule(text: str) -> tuple[str, Scheme | None]:
    pattern, _, scheme = text.rpartition("=")
    return pattern or "*", None if pattern and scheme == "None" else _scheme(scheme)


def _rules_in(name: str) -> list[tuple[str, Scheme | None]]:
    try:
        if not (rules := parse_object(Path(name).read_bytes(), name)):
            raise ValueError(f"{name} names no weights.")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return [_rule(f"{pattern}={scheme}") for pattern, scheme in rules.items()]


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _number(rule: str, obeys: Callable[[Any], bool], kind: type = float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if obeys(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule}, not {text!r}")

    return parse


_temperature = _number("a number, 0 or more", lambda value: 0 <= value < math.inf)
_positive = _number("a number above 0", lambda value: 0 < value < math.inf)
_probability = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_whole = _number("a whole number from 0 to 2**63 - 1", lambda value: 0 <= value < 2**63, int)


def _device(text: str) -> torch.device:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {cause:.200}") from None
    return torch.device(text)


class _Windows(argparse.Action):
    """It replaces both defaults."""

    def __call__(self, _: Any, options: argparse.Namespace, count: Any, __: Any = None) -> None:
        options.windows = options.distilled_windows = count


def _add_windows(parser: argparse.ArgumentParser, verb: str, default: int, other: str = "") -> None:
    summary = f"{verb} on the first N windows of {WINDOW} tokens (default: %(default)s{other})"
    parser.add_argument(
        "--windows", metavar="N", type=_count, action=_Windows, default=default, help=summary
    )


def add_activations(parser: argparse.ArgumentParser, summary: str) -> None:
    names = get_args(Activations)
    summary += f": {', '.join(names)}"
    parser.add_argument("--activations", metavar="A", choices=names, help=summary)


def _add_convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add(
        "--scheme",
        metavar="[PATTERN=]SCHEME",
        type=_rule,
        action="append",
        help=f"{_SCHEMES} (default: nvfp4). Repeat it with patterns, such as lm_head=fp8, to "
        "give some weights another. With patterns alone, the rest stay unquantized",
    )
    summary = "a JSON object of patterns and schemes, such as the schemes.json of --bits"
    add(
        "--scheme-file",
        metavar="FILE",
        type=_rules_in,
        action="extend",
        dest="scheme",
        help=summary,
    )
    add(
        "--bits",
        metavar="N",
        type=_positive,
        help="choose each layer's scheme, for at most N bits a weight on average: among those of "
        "--scheme, or else nvfp4, mxfp6 and fp8",
    )
    add(
        "--skip",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave the weights with this name or glob alone; may be repeated",
    )
    add(
        "--adapter", metavar="DIR", type=Path, help="merge this LoRA adapter into the weights first"
    )
    add_activations(parser, "store with each quantized weight that its inputs are rounded to A")
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--calibrate",
        metavar="FILE",
        type=read_text,
        help=f"run GPTQ on this {_TEXT}, one block at a time. A run that is cut off resumes",
    )
    summary = "run GPTQ on text that the model writes, as --bits and --distill do by default"
    either("--self-calibrate", action="store_const", const=OWN_TEXT, dest="calibrate", help=summary)
    _add_windows(parser, "calibrate", WINDOWS, f", or {DISTILLED_WINDOWS} with --distill")
    parser.set_defaults(distilled_windows=DISTILLED_WINDOWS)
    summary = (
        "after GPTQ on more text, train towards the original's predictions for this many steps"
    )
    add("--distill", metavar="STEPS", type=_count, help=summary)
    add(
        "--format",
        choices=["fewbits", "compressed-tensors"],
        default="fewbits",
        help="compressed-tensors is vLLM's format (default: %(default)s)",
    )
    add(
        "--shard-mb",
        metavar="N",
        type=_count,
        default=SHARD_BYTES // 10**6,
        help="the size of a shard, which bounds the memory needed (default: %(default)s)",
    )
    add("--force", action="store_true", help="replace OUT if it holds a model")


def add_decoding_options(parser: argparse.ArgumentParser) -> None:
    """The options that ``generate.decoding`` reads."""
    add = parser.add_argument
    add("--exact", action="store_true", help="round exactly as transformers does, which is slower")
    add_activations(parser, "round the quantized layers' inputs to A, of which int8 is the fastest")


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="a chat message, or the text to continue")
    add("--max-tokens", metavar="N", type=_count, default=128, help="default: %(default)s")
    add(
        "--temperature",
        metavar="T",
        type=_temperature,
        default=0.0,
        help="sample if above 0 (default: always the likeliest token)",
    )
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add_decoding_options(parser)


def _add_chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="the system message (default: the template's)")
    summary = "the longest answer (default: %(default)s)"
    add("--max-tokens", metavar="N", type=_count, default=1024, help=summary)
    add_decoding_options(parser)
    add = parser.add_argument_group("sampling (default: the model's own settings)").add_argument
    add("--temperature", metavar="T", type=_temperature, help="0 takes the likeliest token")
    add("--top-p", metavar="P", type=_probability, help="keep the likeliest tokens that sum to P")
    add("--top-k", metavar="K", type=_whole, help="keep the K likeliest tokens; 0 keeps all")
    add("--min-p", metavar="P", type=_probability, help="drop tokens below P times the likeliest")
    add("--repetition-penalty", metavar="R", type=_positive, help="above 1, discourage repeats")
    add("--seed", metavar="N", type=_whole, help="make the answers repeatable")


def _add_serve(commands: Any) -> None:
    """transformers parses PATH and its own options, since only it knows which take a value."""
    summary = "serve a model through an OpenAI-compatible API"
    parser = commands.add_parser(
        "serve",
        help=summary,
        description=f"{summary}. PATH is {_MODEL}.",
        usage="%(prog)s PATH [options]",
        epilog="All other options go to transformers' server, such as --host (localhost), --port "
        "(8000), --device and --trust-remote-code. `transformers serve --help` lists them.",
        allow_abbrev=False,
    )
    add_decoding_options(parser)
    _add_reading_options(parser)


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow-pickle", action="store_true", help="read pytorch_model.bin if need be")
    add("--quiet", action="store_true", help="show no progress bars")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--scheme",
        type=_scheme,
        action="append",
        help=f"{_SCHEMES}; may be repeated (default: nvfp4, mxfp4, mxfp6, mxfp8 and fp8)",
    )
    _add_measuring(parser, windows=4, plot=Path("compare.png"))


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="the models to compare with it")
    summary = "of the activations; auto is each model's own (default: %(default)s)"
    add("--dtype", choices=["float32", "auto"], default="float32", help=summary)
    _add_measuring(parser, windows=16, plot=None)


def _add_measuring(parser: argparse.ArgumentParser, windows: int, plot: Path | None) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", type=read_test_text, help=f"a {_TEXT}; default: Python's manual")
    _add_windows(parser, "measure", default=windows)
    summary = "a .png, .svg or .pdf file to write (default: %(default)s)"
    add("--plot", metavar="FILE", type=Path, default=plot, help=summary)
    add("--force", action="store_true", help="replace the plot if it exists")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fewbits-quant",
        description="Stores the weights of Hugging Face models in 4, 6 or 8 bits.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_own in (
        ("convert", "quantize a model, or change a quantized one's format", _add_convert),
        ("generate", "stream a model's answer to a prompt", _add_generate),
        ("chat", "hold a conversation, in a terminal or through a pipe", _add_chat),
        ("inspect", "list a checkpoint's tensors and verify its checksums", None),
        ("compare", "measure size, speed and quality in several schemes", _add_compare),
        ("eval", "measure how far models' predictions are from the first one's", _add_eval),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add = command.add_argument
        if add_own is None:
            add("model", metavar="PATH", help=f"{_MODEL}, or a file that save() wrote")
        else:
            add("model", metavar="PATH" if name in ("generate", "chat") else "MODEL", help=_MODEL)
            add_own(command)
            add("--device", type=_device, default="cpu", help="where the model runs (default: cpu)")
            add("--trust-remote-code", action="store_true", help="run the model's own Python code")
        add("--json", action="store_true", help="print the result as one JSON object")
        _add_reading_options(command)
    _add_serve(commands)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    options, others = parser.parse_known_args(arguments)
    options.others = others
    if options.others and options.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(options.others)}")
    return options
