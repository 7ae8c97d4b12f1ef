"""fewbits-quant convert."""

from __future__ import annotations

import argparse
import collections
import functools
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._io.folder import files, writer
from .._io.folder.compressed_tensors_writer import Kind
from .._model.report import in_units
from .._tensor.quantized import QuantizedTensor
from .._validation import name_of
from .._weights.choices import Choice, Plan, with_shared_scales
from .._weights.fused import shared_amax
from ..hf._adapted import AdaptedSource
from ..hf._config import FewbitsConfig, plan
from ..hf._export.card import write_card
from ..hf._export.compressed_tensors import check_export
from ..hf._loading import Source
from ..hf._names import Incoming
from ..hf._saving import write_config, write_weights
from .data.windows import OWN_TEXT
from .fitting import schemes
from .fitting.samples import Samples
from .fitting.weights import calibrated_weights, distilled_weights, remove_journals
from .output import Result


def _config(options: argparse.Namespace, choice: dict[str, str | None] | None) -> FewbitsConfig:
    rules: dict[str, Any] = choice or dict(options.scheme or [("*", "nvfp4")])
    if not choice and len(rules) < len(options.scheme or ()):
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
        words += ["--self-calibrate"] if options.calibrate is OWN_TEXT else ["--calibrate", "FILE"]
        words += ["--windows", str(options.windows)]
    for name in "bits", "distill":
        if value := getattr(options, name):
            words += [f"--{name}", str(value)]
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
    if options.calibrate is None and (options.bits or options.distill):
        options.calibrate = OWN_TEXT
    if options.distill:
        options.windows = options.distilled_windows
    samples = Samples(source, options)
    choice = schemes.choose(samples, options, draft) if options.bits else None
    model, config, planned = source.skeleton, _config(options, choice), Plan([], {}, {})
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

    if options.format == "compressed-tensors":
        planned = with_shared_scales(model, planned, warn=False)
        inputs = options.activations, options.activations == "nvfp4" and bool(options.calibrate)
        to_come = {name: Kind(each.scheme, *inputs) for name, each in planned.by_name().items()}
        check_export(model, read() if source.checkpoint.method else (), to_come)
    choices = planned.by_name()
    rounded = _rounder(source, incoming, choices)
    calibrated: Mapping[str, Tensor] = {}
    if options.calibrate:
        calibrated = calibrated_weights(samples, choices, rounded, options, draft)
    tokens = samples.tokens if options.calibrate else 0
    extras: dict[str, Any] = {"choice": choice} if choice else {}
    notes = [schemes.describe(choice, options.out)] if choice else []
    if options.distill:
        calibrated, before, after = distilled_weights(samples, calibrated, config, options.quiet)
        extras["held_out_kl"] = {"calibrated": before, "distilled": after}
        notes.append(f"Distillation took the held-out KL from {before:.4f} to {after:.4f}.")
    del samples  # and with it the unquantized model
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
    if options.calibrate:
        remove_journals(options.out, draft)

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
            **extras,
        },
        f"Wrote {str(options.out)!r}: {weights}; {sizes}."
        + (f"\nLeft alone, since no --scheme pattern names them: {roles}." if left else "")
        + "".join(f"\n{note}" for note in notes),
    )
