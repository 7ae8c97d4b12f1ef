"""Accumulates each weight's Hessian, XᵀX, where the rows of X are its input activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .matmul import add_product
from .watcher import Reader

# torch has no symmetric matmul (syrk), so bands of the lower triangle do it in half the work.
_BANDS, _NARROWEST_BAND = 16, 192


class Hessian(NamedTuple):
    """XᵀX in fp32, and the weights or experts whose inputs were exactly these rows."""

    readers: list[Reader]
    matrix: Tensor
    tokens: int
    # The largest magnitude in X.
    amax: float
    # For each weight, XᵀE, where E is what its outputs lack because earlier layers are quantized.
    shortfalls: dict[str, Tensor] | None = None
    # For a seed, each weight's gradient of a random function of its block's output, if known.
    gradients: Callable[[int], dict[str, Tensor]] = lambda seed: {}


def _bands(size: int) -> list[slice]:
    height = max(size // _BANDS, _NARROWEST_BAND)
    return [slice(start, start + height) for start in range(0, size, height)]


class _Accumulator:
    """Keeps the activations themselves while they are smaller than XᵀX, as most experts' are."""

    def __init__(self) -> None:
        self.tokens, self.amax = 0, 0.0
        self._rows: list[Tensor] = []
        self._lower: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self._rows.append(rows)
        self.tokens += len(rows)
        self.amax = max(self.amax, *(abs(float(end)) for end in rows.aminmax()))
        if self.tokens >= rows.shape[1]:
            self._lower, self._rows = self.lower(), []

    def lower(self) -> Tensor:
        """Each band of rows is right up to the end of its square on the diagonal."""
        lower = self._lower
        if self._rows:
            rows = self._rows[0] if len(self._rows) == 1 else torch.cat(self._rows)
            size = rows.shape[1]
            lower = rows.new_zeros(size, size) if lower is None else lower
            for band in _bands(size):
                add_product(lower[band, : band.stop], rows[:, band].T, rows[:, : band.stop])
        assert lower is not None
        return lower

    def is_finite(self) -> bool:
        squares = [rows.square().sum(0) for rows in self._rows]
        squares += [] if self._lower is None else [self._lower.diagonal()]
        return bool(torch.stack(squares).sum(0).isfinite().all())


def _mirrored(lower: Tensor) -> Tensor:
    for band in _bands(len(lower)):
        lower[: band.start, band] = lower[band, : band.start].T
    return lower


def _same(kept: Tensor, rows: Tensor) -> bool:
    is_like = kept.device == rows.device and kept.shape == rows.shape
    return is_like and torch.equal(kept, rows.float())


class Hessians:
    """Consecutive weights with the same input, such as q, k and v, share one accumulator."""

    def __init__(self) -> None:
        self._accumulators: dict[tuple[Reader, ...], _Accumulator] = {}
        self._latest: Tensor | None = None
        self._readers: list[Reader] = []

    def add(self, reader: Reader, rows: Tensor) -> None:
        latest = self._latest
        if latest is None or reader in self._readers or not _same(latest, rows):
            self._flush()
            self._latest = rows.to(torch.float32, copy=True)  # the model may overwrite its own
        self._readers.append(reader)

    def _flush(self) -> None:
        if self._latest is not None:
            self._accumulators.setdefault(tuple(self._readers), _Accumulator()).add(self._latest)
        self._latest, self._readers = None, []

    def first_not_finite(self) -> str | None:
        self._flush()
        return next(
            (key[0].name for key, sum_ in self._accumulators.items() if not sum_.is_finite()), None
        )

    def __iter__(self) -> Iterator[Hessian]:
        """Each reader appears once. Only one whole matrix is built at a time."""
        self._flush()
        shares: dict[Reader, list[_Accumulator]] = {}
        for readers, share in self._accumulators.items():
            for reader in readers:
                shares.setdefault(reader, []).append(share)
        alike: dict[tuple[_Accumulator, ...], list[Reader]] = {}
        for reader, sums in shares.items():
            alike.setdefault(tuple(sums), []).append(reader)
        for (first, *others), group in alike.items():
            lower = sum((other.lower() for other in others), first.lower())
            tokens = sum((other.tokens for other in others), first.tokens)
            amax = max(each.amax for each in (first, *others))
            yield Hessian(group, _mirrored(lower), tokens, amax)
