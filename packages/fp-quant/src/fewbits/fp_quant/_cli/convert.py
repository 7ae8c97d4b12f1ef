"""fewbits-quant convert."""

from __future__ import annotations

import argparse
import collections
import functools
import shlex
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._calibration.gptq import LOOKED_UP, calibrate
from .._calibration.inputs import Input
from .._io.folder import files, writer
from .._io.folder.compressed_tensors_writer import Kind
from .._model.report import in_units
from .._slots import slots_of, tied_groups
from .._tensor.quantized import QuantizedTensor
from .._validation import name_of
from .._weights.choices import Choice, Plan, with_shared_scales
from .._weights.fused import shared_amax
from ..hf._adapted import AdaptedSource
from ..hf._config import FewbitsConfig, plan
from ..hf._export.card import write_card
from ..hf._export.compressed_tensors import check_export, check_quantized
from ..hf._loading import Source
from ..hf._names import Incoming
from ..hf._saving import write_config, write_weights
from .output import Result
from .text import context_of, windows_of


def _config(options: argparse.Namespace) -> FewbitsConfig:
    rules = dict(options.scheme or [("*", "nvfp4")])
    if len(rules) < len(options.scheme or ()):
        raise ValueError("--scheme is given twice for the same weights.")
    if "*" in rules:
        rules["*"] = rules.pop("*")  # last, so that it takes what the patterns leave
    scheme = rules["*"] if list(rules) == ["*"] else rules
    return FewbitsConfig(scheme, skip=options.skip, activations=options.activations)


def _options_used(options: argparse.Namespace, tokens: int) -> str:
    """The command for the model card, with the options that decide the weights and no paths."""
    words = ["fewbits-quant", "convert", "MODEL", "OUT", "--format", options.format]
    for pattern, scheme in options.scheme or ():
        words += ["--scheme", str(scheme) if pattern == "*" else f"{pattern}={scheme}"]
    words += [word for pattern in options.skip for word in ("--skip", pattern)]
    if options.activations:
        words += ["--activations", options.activations]
    if options.adapter:
        words += ["--adapter", "DIR"]
    if tokens:
        words += ["--calibrate", "FILE", "--windows", str(options.windows)]
    return shlex.join(words)


def _rounder(
    source: Source, incoming: Incoming, choices: dict[str, Choice]
) -> Callable[[str, Tensor], QuantizedTensor]:
    @functools.cache
    def amax(names: tuple[str, ...]) -> float:
        """Reads ahead one weight at a time, and keeps none."""
        steps = (incoming.read(name) for name in names if name in incoming.steps)
        read = (item for step in steps for item in step.items() if item[0] in names)
        return shared_amax(source.as_loaded(*item) for item in read)

    def rounded(name: str, weight: Tensor) -> QuantizedTensor:
        choice = choices[name]._replace(amax=amax(choices[name].shares_with))
        return choice.quantize("convert", name, source.as_loaded(name, weight))

    return rounded


def _windows(source: Source, text: str, count: int) -> Tensor:
    if source.skeleton.main_input_name != "input_ids":
        raise ValueError(
            f"A {type(source.skeleton).__name__} does not read text. Calibrate it in Python, with "
            "quantize_model(..., calibration=inputs)."
        )
    windows = windows_of(text, source.tokenizer(), count, context_of(source.config))
    if len(windows) < count:
        warnings.warn(
            f"The text fills only {len(windows)} of the {count} windows. More would help.",
            stacklevel=1,
        )
    return windows


def _calibrated_weights(
    source: Source,
    names: Collection[str],
    rounded: Callable[[str, Tensor], QuantizedTensor],
    options: argparse.Namespace,
) -> tuple[dict[str, QuantizedTensor], int]:
    """The named weights after GPTQ, which keeps their global scales, and the number of tokens."""
    windows = _windows(source, options.calibrate, options.windows)
    keywords = ["input_ids", "decoder_input_ids"][: 1 + source.config.is_encoder_decoder]
    inputs: list[Input] = [dict.fromkeys(keywords, window[None]) for window in windows]
    # Many CPUs multiply 16-bit matrices several times slower than fp32 ones.
    model = source.load(torch.float32 if options.device.type == "cpu" else None)
    model.to(options.device).config.use_cache = False
    groups = [group for group in tied_groups(slots_of(model, "convert")) if group[0].name in names]
    weights = [(group, rounded(group[0].name, group[0].tensor)) for group in groups]
    reasons = calibrate(model, weights, inputs, True, not options.quiet)
    if left := [(name, reason) for name, reason in reasons.items() if reason != LOOKED_UP]:
        name, reason = left[0]
        warnings.warn(
            f"{len(left)} weights are not wholly calibrated, such as {name!r}: {reason}.",
            stacklevel=1,
        )
    return {slot.name: weight for group, weight in weights for slot in group}, windows.numel()


def _warn_of_damaged_settings(folder: Path) -> None:
    """They are only copied, so the damage would otherwise show when the result is first used."""
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        if (folder / name).is_file():
            try:
                files.check_loadable_json(folder / name)
            except ValueError as error:
                warnings.warn(f"{name} is copied, but cannot be loaded: {error}", stacklevel=1)


def run(options: argparse.Namespace) -> Result:
    # First of all, so that an output that cannot be written costs no download and no work.
    with writer.staging(options.out, options.force) as draft:
        return _convert(options, draft)


def _convert(options: argparse.Namespace, draft: Path) -> Result:
    reading = options.trust_remote_code, options.allow_pickle
    adapted = options.adapter and AdaptedSource(options.model, options.adapter, *reading)
    source = adapted or Source(options.model, *reading)
    writer.check_destination(options.out, options.force, source.folder)
    writer.copy_companions(source.folder, draft)
    if adapted:
        writer.check_destination(options.out, options.force, options.adapter)
        adapted.copy_settings(draft)
    _warn_of_damaged_settings(draft)
    model, config, planned = source.skeleton, _config(options), Plan([], {}, {})
    if source.checkpoint.method is None:
        planned = plan(model, config)
    elif adapted and (options.scheme or not (options.skip or options.calibrate)):
        planned = adapted.plan_on_quantized(config if options.scheme else None)
    elif options.scheme or options.skip or options.calibrate:
        raise ValueError(
            f"{source.name!r} is quantized already, and rounding twice loses accuracy. Start from "
            "the original, or drop --scheme, --skip and --calibrate to change only the format."
        )
    incoming = source.incoming()

    def read() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in source.checked(incoming):
            if options.activations and isinstance(tensor, QuantizedTensor):
                tensor._set_activations(options.activations)
            yield name, tensor

    if options.format == "compressed-tensors" and planned.chosen:
        planned = with_shared_scales(model, planned, warn=False)
        inputs = options.activations, options.activations == "nvfp4" and bool(options.calibrate)
        check_export(model, {n: Kind(c.scheme, *inputs) for n, c in planned.by_name().items()}, {})
    elif options.format == "compressed-tensors":
        check_quantized(model, read())
    choices = planned.by_name()
    rounded = _rounder(source, incoming, choices)
    calibrated, tokens = (
        _calibrated_weights(source, choices, rounded, options) if options.calibrate else ({}, 0)
    )
    read_bytes, dtypes = 0, collections.Counter[torch.dtype]()

    def converted(bar: Any) -> Iterator[tuple[str, Tensor]]:
        nonlocal read_bytes
        for name, tensor in read():
            read_bytes += tensor.nbytes
            dtypes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
            if name in calibrated:
                tensor = calibrated[name].to("cpu", source.as_loaded(name, tensor).dtype, copy=True)
            elif name in choices:
                tensor = rounded(name, tensor)
            yield name, tensor
            bar.update(name in incoming.steps)

    with tqdm(None, "Converting", len(incoming.steps), unit="tensor", disable=options.quiet) as bar:
        shards = writer.ShardWriter(draft, options.shard_mb * 10**6)
        quantization, kinds = write_weights(model, converted(bar), shards, options.format)
    if source.checkpoint.method is None and options.format == "fewbits":
        quantization = config.to_dict()
    settings = dict(source.checkpoint.config)
    if not source.checkpoint.dtype_name:
        settings["dtype"] = name_of(dtypes.most_common(1)[0][0])
    write_config(draft, settings, quantization)
    write_card(draft, source.name, options.format, kinds, _options_used(options, tokens))

    counts = collections.Counter(str(kind.scheme) for kind in kinds)
    weights = ", ".join(f"{count} weights in {scheme}" for scheme, count in counts.items())
    sizes = f"{in_units(read_bytes)} became {in_units(shards.nbytes)}"
    left = planned.roles
    roles = ", ".join(f"{role} ({n})" for role, n in collections.Counter(left.values()).items())
    return Result(
        {
            "path": str(options.out),
            "format": options.format,
            "schemes": counts,
            "source_bytes": read_bytes,
            "bytes": shards.nbytes,
            "calibration_tokens": tokens,
            "left_alone": left,
        },
        f"Wrote {str(options.out)!r}: {weights}; {sizes}."
        + (f"\nLeft alone, since no --scheme pattern names them: {roles}." if left else ""),
    )
