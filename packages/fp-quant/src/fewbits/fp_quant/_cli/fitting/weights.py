"""The weights that calibration and distillation give."""

from __future__ import annotations

import argparse
import copy
import hashlib
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..._calibration.gptq import LOOKED_UP, Job, run_jobs
from ..._calibration.inputs import Input
from ..._io.paths import real
from ..._io.tensor_file import checksum, entries_of
from ..._model.training import fake_quantize_model
from ..._quality.distill import Distilled, distill
from ..._slots import Slot, install_quantized, slots_of, tied_groups
from ..._tensor.quantized import QuantizedTensor
from ..._weights.choices import Choice
from ...hf._config import FewbitsConfig
from ...hf._loading import Source, loaded_dtype
from .journal import Journal
from .samples import Samples

_LONGEST_NAME = 200  # bytes, so that the journals' folder stays within 255
Rounder = Callable[[str, Tensor], QuantizedTensor]


class _Calibrated(Mapping[str, Tensor]):
    """Reads each weight when it is asked for. Tied ones are stored under their first name."""

    def __init__(self, journal: Journal, stored: dict[str, str]) -> None:
        self._journal, self._stored = journal, stored

    def __getitem__(self, name: str) -> Tensor:
        return self._journal.finished(self._stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def _journals(out: Path, draft: Path) -> Path:
    """Beside the result, where it outlasts the run, if that folder can be written."""
    place = real(out)
    parent = place.parent if os.access(place.parent, os.W_OK) else draft
    name = os.fsencode(place.name)
    short = place.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return parent / f".{short}.calibration"


def remove_journals(out: Path, draft: Path) -> None:
    if (folder := _journals(out, draft)).exists():
        shutil.rmtree(folder)


def _fingerprint(
    source: Source, choices: dict[str, Choice], rounded: Rounder, inputs: list[Input], device: str
) -> str:
    """Of all that decides the result, so that no other run's weights are taken for this one's."""
    settings = {"config": source.checkpoint.config, "choices": repr(choices), "device": device}
    digest = hashlib.sha256(checksum(settings, {}).encode())
    for batch in inputs:
        tensors = {"": batch} if isinstance(batch, Tensor) else dict(batch)
        digest.update(checksum({}, entries_of(tensors)).encode())
    for name, tensor in source.incoming():
        if name in choices and not torch.isfinite(source.as_loaded(name, tensor)).all():
            rounded(name, tensor)  # raises its error now, before any work
        digest.update(checksum({}, entries_of({name: tensor})).encode())
    return digest.hexdigest()[:32]


def calibrated_weights(
    samples: Samples,
    choices: dict[str, Choice],
    rounded: Rounder,
    options: argparse.Namespace,
    draft: Path,
) -> Mapping[str, Tensor]:
    """The chosen weights after GPTQ, which keeps their global scales. They stay on the disk."""

    def job(group: list[Slot]) -> Job:
        slot = group[0]
        return Job(group, choices[slot.name].transposed, lambda: rounded(slot.name, slot.tensor))

    inputs, (model, loader) = samples.calibration(), samples.model_by_blocks()
    groups = tied_groups(slots_of(model, "convert"))
    jobs = {group[0].name: job(group) for group in groups if group[0].name in choices}
    journals = _journals(options.out, draft)
    folder = journals / _fingerprint(samples.source, choices, rounded, inputs, options.device.type)
    if journals.exists() and not folder.exists():
        warnings.warn(
            f"{str(journals)!r} is from a run with another model, text or options, so calibration "
            "starts from the beginning.",
            stacklevel=1,
        )
    journal = Journal(folder)
    if journal.notes and not options.quiet:
        print(f"Resuming after {len(journal.notes)} of {len(jobs)} weights.", file=sys.stderr)
    run_jobs(model, jobs, inputs, True, not options.quiet, journal, loader)
    if left := [(name, reason) for name, reason in journal.reasons.items() if reason != LOOKED_UP]:
        name, reason = left[0]
        warnings.warn(
            f"{len(left)} weights are not wholly calibrated, such as {name!r}: {reason}.",
            stacklevel=1,
        )
    return _Calibrated(journal, {slot.name: name for name in jobs for slot in jobs[name].group})


def distilled_weights(
    samples: Samples, start: Mapping[str, Tensor], config: FewbitsConfig, quiet: bool
) -> Distilled:
    """The weights of ``start`` after training, and the norms and biases that were trained too."""
    if samples.source.checkpoint.method is not None:
        raise ValueError(
            f"{samples.source.name!r} is quantized already. --distill needs the original."
        )
    original = samples.model
    model = copy.deepcopy(original, {id(p): p for p in original.parameters() if p.ndim > 1})
    for group in tied_groups(slots_of(model, "convert")):
        if group[0].name in start:
            install_quantized(group, start[group[0].name].to(group[0].tensor.device).float())
    fake_quantize_model(model, config.scheme, skip=config.skip)
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    dtypes = {name: loaded_dtype(samples.source.skeleton, name) for name in names}
    result = distill(original, model, samples.training(), samples.held_out(), dtypes, not quiet)
    if not result.kl_after < result.kl_before:
        warnings.warn(
            "Distillation did not lower the KL divergence on held-out text, so the calibrated "
            "weights are kept. More text or steps may help.",
            stacklevel=1,
        )
    return result
