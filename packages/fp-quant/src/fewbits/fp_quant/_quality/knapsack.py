"""The multiple-choice knapsack problem."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Beyond this many partial solutions, only the best of each narrow range of sizes is kept.
MAX_STATES = 1 << 13


def best_choice(
    sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], budget: int
) -> list[int]:
    """One option for each item, with the least total loss among those within the budget.

    It extends the Pareto front of size and loss one item at a time (Nemhauser and Ullmann). Sizes
    are never rounded, so the budget always holds. The smallest options must fit in it.
    """
    spare = budget - sum(map(min, sizes))
    size, loss, origins = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_losses in zip(sizes, losses, strict=True):
        size = np.add.outer(size, np.subtract(own_sizes, min(own_sizes))).ravel()
        loss = np.add.outer(loss, own_losses).ravel()
        kept = np.lexsort((loss, size))
        kept = kept[size[kept] <= spare]
        kept = kept[np.r_[True, loss[kept[1:]] < np.minimum.accumulate(loss[kept])[:-1]]]
        if len(kept) > MAX_STATES:
            ranges = -(-size[kept] * MAX_STATES // size[kept[-1]])  # size 0 has one of its own
            kept = kept[np.r_[ranges[1:] != ranges[:-1], True]]
        size, loss = size[kept], loss[kept]
        origins.append(kept.astype(np.int32))
    state, choice = len(size) - 1, []
    for origin, options in zip(reversed(origins), reversed(sizes), strict=True):
        state, option = divmod(int(origin[state]), len(options))
        choice.append(option)
    return choice[::-1]
