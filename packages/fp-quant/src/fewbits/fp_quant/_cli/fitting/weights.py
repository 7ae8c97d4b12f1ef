"""The weights that calibration and distillation give."""

from __future__ import annotations

import argparse
import copy
import warnings
from collections.abc import Callable, Collection

from torch import Tensor

from ..._calibration.gptq import LOOKED_UP, calibrate
from ..._model.training import fake_quantize_model
from ..._quality.distill import Distilled, distill
from ..._slots import install_quantized, slots_of, tied_groups
from ..._tensor.quantized import QuantizedTensor
from ...hf._config import FewbitsConfig
from ...hf._loading import loaded_dtype
from .samples import Samples


def calibrated_weights(
    samples: Samples,
    names: Collection[str],
    rounded: Callable[[str, Tensor], QuantizedTensor],
    options: argparse.Namespace,
) -> dict[str, Tensor]:
    """The named weights after GPTQ, which keeps their global scales."""
    inputs, model = samples.calibration(), samples.model
    groups = [group for group in tied_groups(slots_of(model, "convert")) if group[0].name in names]
    weights = [(group, rounded(group[0].name, group[0].tensor)) for group in groups]
    reasons = calibrate(model, weights, inputs, True, not options.quiet)
    if left := [(name, reason) for name, reason in reasons.items() if reason != LOOKED_UP]:
        name, reason = left[0]
        warnings.warn(
            f"{len(left)} weights are not wholly calibrated, such as {name!r}: {reason}.",
            stacklevel=1,
        )
    return {slot.name: weight for group, weight in weights for slot in group}


def distilled_weights(
    samples: Samples, start: dict[str, Tensor], config: FewbitsConfig, quiet: bool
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
            install_quantized(group, start[group[0].name].float())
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
