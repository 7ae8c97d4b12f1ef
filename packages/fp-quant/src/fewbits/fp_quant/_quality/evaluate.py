"""Measures how far models' outputs are from an original's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._calibration.inputs import Input, evaluating
from .outputs import Outputs, divergence, outputs_of

# Positions are scored in runs of about this many logits, which stay in the cache.
_RUN = 1 << 20
_MOMENTS = "original squared", "product", "squared"


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Means over ``tokens`` positions. A measure that does not apply is None.

    ``kl`` is KL(original || model) in nats, and ``top1_agreement`` the share of positions at which
    both favour the same class. Each ``_error`` is a standard error that treats sequences, not
    tokens, as independent; it is None for one sequence.
    """

    tokens: int
    kl: float | None = None
    kl_error: float | None = None
    top1_agreement: float | None = None
    top1_agreement_error: float | None = None
    perplexity: float | None = None
    perplexity_error: float | None = None
    original_perplexity: float | None = None
    original_perplexity_error: float | None = None
    cosine: float | None = None
    cosine_error: float | None = None

    def __repr__(self) -> str:
        values = vars(self)
        shown = (
            f"{name}={value:.5g}" + ("" if error is None else f" +- {error:.2g}")
            for name, value in values.items()
            if value is not None and f"{name}_error" in values
            for error in [values[f"{name}_error"]]
        )
        return f"Evaluation(tokens={self.tokens}, {', '.join(shown)})"


class _Mean:
    """A mean over tokens and its cluster-robust standard error, from running sums."""

    def __init__(self) -> None:
        self.sequences = self.tokens = 0
        self._total = self._total_squares = self._products = self._token_squares = 0.0

    def add_sequence(self, total: float, tokens: int) -> None:
        self.sequences += 1
        self.tokens += tokens
        self._total += total
        self._total_squares += total * total
        self._products += total * tokens
        self._token_squares += tokens * tokens

    def result(self) -> tuple[float, float | None]:
        mean, count = self._total / self.tokens, self.sequences
        if count == 1:
            return mean, None
        squares = self._total_squares + mean * (mean * self._token_squares - 2 * self._products)
        return mean, math.sqrt(max(squares, 0) * count / (count - 1)) / self.tokens


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    first, second = first.double(), second.double()
    norms = first.norm(dim=-1) * second.norm(dim=-1)
    return torch.where(norms == 0, (first == second).all(-1), (first * second).sum(-1) / norms)


def _scores(expected: Tensor, found: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
    agreement = expected.argmax(-1) == found.argmax(-1)
    expected, found = expected.float().log_softmax(-1), found.float().log_softmax(-1)
    scores = {"kl": divergence(expected, found), "top1_agreement": agreement}
    if targets is not None:
        known = targets.clamp(0, found.shape[1] - 1).long()
        for name, rows in ("perplexity", found), ("original_perplexity", expected):
            # A token that the model reads but cannot predict, such as an image's, has no chance.
            scores[name] = -rows.gather(1, known[:, None])[:, 0].where(known == targets, -torch.inf)
    return scores


def _sums(original: Outputs, values: Tensor) -> Iterator[tuple[dict[str, float], int]]:
    """Each measure's sum over each sequence, and the number of its positions."""
    if original.are_numbers:  # one number has no direction, so all inputs' make one vector
        pair = torch.stack([each.flatten().cpu().double() for each in (original.values, values)])
        moments = (pair[[0, 0, 1]] * pair[[0, 1, 1]]).sum(1).tolist()
        yield dict(zip(_MOMENTS, moments, strict=True)), pair.shape[1]
        return
    for row, counted in enumerate(original.counted):
        if not len(positions := counted.nonzero()[:, 0]):
            continue
        sums: dict[str, float] = defaultdict(float)
        for run in positions.split(max(_RUN // values.shape[-1], 1)):
            expected = original.values[row, run]
            found = values[row, run.to(values.device)].to(expected.device)
            if original.are_logits:
                targets = None if original.targets is None else original.targets[row, run]
                scores = _scores(expected, found, targets)
            else:
                scores = {"cosine": _cosine(expected.cpu(), found.cpu())}
            for name, score in scores.items():
                sums[name] += float(score.cpu().sum(dtype=torch.float64))
        yield sums, len(positions)


def _evaluation(means: Mapping[str, _Mean]) -> Evaluation:
    tokens = max(running.tokens for running in means.values())
    if _MOMENTS[0] in means:
        first, product, second = (means[name].result()[0] for name in _MOMENTS)
        norms = math.sqrt(first * second)
        return Evaluation(tokens, cosine=product / norms if norms else float(first == second))
    fields: dict[str, float | None] = {}
    for name, running in means.items():
        mean, error = running.result()
        if name.endswith("perplexity"):
            mean = float(torch.tensor(mean, dtype=torch.float64).exp())  # math.exp may overflow
            error = None if error is None else error * mean
        fields |= {name: mean, f"{name}_error": error}
    return Evaluation(tokens, **fields)


def evaluate_all(
    original: nn.Module, models: Sequence[nn.Module], inputs: Iterable[Input]
) -> list[Evaluation]:
    """``evaluate`` for several models, for which the original runs only once."""
    for model in original, *models:
        if not isinstance(model, nn.Module):
            raise TypeError(f"evaluate: a model must be an nn.Module, not {type(model).__name__}.")
    if isinstance(inputs, Tensor | Mapping | str):
        raise TypeError(
            f"evaluate: inputs must be an iterable of model inputs, not {type(inputs).__name__}. "
            "For one batch pass [batch], and tokenize text first."
        )
    results: list[dict[str, _Mean]] = [defaultdict(_Mean) for _ in models]
    with ExitStack() as stack:
        for model in original, *models:
            stack.enter_context(evaluating(model))
        for index, batch in enumerate(inputs):
            expected = outputs_of(original, batch, f"evaluate: the original, on input {index},")
            for model, means in zip(models, results, strict=True):
                subject = f"evaluate: the model, on input {index},"
                found = expected if model is original else outputs_of(model, batch, subject)
                if found.values.shape != expected.values.shape:
                    raise ValueError(
                        f"{subject} gives outputs of shape {tuple(found.values.shape)}, and the "
                        f"original {tuple(expected.values.shape)}. Only models with the same "
                        "vocabulary or features can be compared."
                    )
                for sums, tokens in _sums(expected, found.values):
                    for name, total in sums.items():
                        means[name].add_sequence(total, tokens)
                del found  # so that only two models' outputs exist at a time
            del expected
    if not all(results):
        raise ValueError(
            "evaluate: the inputs hold no position to score. A language model needs at least two "
            "tokens that are not padding, and an iterator can be read only once."
        )
    return list(map(_evaluation, results))


def evaluate(original: nn.Module, model: nn.Module, inputs: Iterable[Input]) -> Evaluation:
    """Compares two models' outputs, one input at a time, in eval mode.

    Each input is a tensor or a dict of keyword arguments. Models with logits get ``kl`` and
    ``top1_agreement``, and ``perplexity`` if they predict the next token or the inputs have
    ``labels``. Others get ``cosine``. Positions that ``attention_mask`` hides or whose label is
    -100 do not count. Outputs of different shapes raise ValueError, and NaN outputs give NaN.
    """
    return evaluate_all(original, [model], inputs)[0]
