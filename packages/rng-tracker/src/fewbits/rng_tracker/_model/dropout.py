"""Turns a model's dropout into keyed dropout."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.hooked_forward import change_class, runs_class_forward
from fewbits.kernels._shared.patterns import NameIndex

from .._arguments import integer
from .functional import FunctionalSite, may_call_dropout, set_site
from .inspection import unreachable_dropout
from .names import matching, module_names, require_distinct, selected
from .sites import Site, TensorParallelCheck

_OPERATION = "key_dropout"


class KeyedDropout(nn.Dropout, Site):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        # The count of calls and the log of tickets must not be frozen into a graph.
        drop = torch.compiler.disable(self.drop) if torch.compiler.is_compiling() else self.drop
        output: Tensor = drop(input, self.p, self.batch_dim)
        return input.copy_(output) if self.inplace else output

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unexamined": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, seed={self.seed}, name={self.key_name!r}"


def _sequence_first(modules: Iterable[nn.Module]) -> set[nn.Module]:
    layers = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
    return {
        child
        for module in modules
        if isinstance(module, layers) and not module.self_attn.batch_first
        for child in module.children()
    }


def key_dropout(
    model: nn.Module,
    seed: int,
    *,
    batch_dim: int | None = None,
    sharded: Mapping[str, Mapping[int, int]] | None = None,
    names: Mapping[str, str] | None = None,
    skip: Iterable[str] = (),
    functional: bool = False,
    flattened: Iterable[str] = (),
) -> dict[str, str]:
    """Makes every nn.Dropout keyed, in place. Returns the dropout it cannot key, with reasons.

    A mask then depends on the seed, the module's name, the step and sample ids of ``dropout_step``,
    the module's earlier calls in that step, and the position within the sample.

    ``functional`` also keys the calls that a module in training mode makes to ``F.dropout``,
    ``F.scaled_dot_product_attention`` and ``F.multi_head_attention_forward``, under its own name.

    ``batch_dim`` is 0 by default, or 1 in torch's sequence-first transformer layers. ``sharded``
    maps globs of modules that get plain shards to {dimension: which of the equal pieces this rank
    has}; the last match wins. ``names`` maps modules to their names in the whole model, if this is
    a part. ``flattened`` has globs of modules in which the batch's dimension may have been merged
    with the next one.
    """
    seed = integer(_OPERATION, "seed", seed)
    if batch_dim is not None:
        batch_dim = integer(_OPERATION, "batch_dim", batch_dim, least=0)
    modules = module_names(_OPERATION, model, names)
    plain = {m: name for m, name in modules.items() if type(m) in (nn.Dropout, KeyedDropout)}
    # A wrapper, such as DDP, has the name of the module inside it.
    wrappers = {m for m, name in modules.items() if name in map(modules.get, m.children())}
    callers = set(filter(may_call_dropout, modules.keys() - wrappers)) if functional else set()
    sites = {m: name for m, name in modules.items() if m in plain or m in callers}
    require_distinct(_OPERATION, sites.values())
    left = selected(_OPERATION, "skip", skip, sites.values())
    merged = selected(_OPERATION, "flattened", flattened, sites.values())
    pieces: dict[str, dict[int, int]] = {}
    index = NameIndex(sites.values())
    for pattern, dims in (sharded or {}).items():
        if not isinstance(dims, Mapping):
            raise TypeError(f"{_OPERATION}: sharded[{pattern!r}] must be a dict, not {dims!r}.")
        checked = {
            integer(_OPERATION, "a dimension", dim): integer(_OPERATION, "a piece", piece, least=0)
            for dim, piece in dims.items()
        }
        pieces |= dict.fromkeys(matching(_OPERATION, "sharded", pattern, index), checked)

    others = {m: name for m, name in modules.items() if m not in plain}
    reasons = {name: unreachable_dropout(m, functional=functional) for m, name in others.items()}
    replaced = {m for m, name in plain.items() if name not in left and not runs_class_forward(m)}
    reasons |= {name: "has a forward of its own" for m, name in plain.items() if m in replaced}
    unreached = {name: reason for name, reason in reasons.items() if reason}
    if unreached:
        first, reason = next(iter(unreached.items()))
        warnings.warn(
            f"{_OPERATION}: the dropout in {len(unreached)} module(s) still depends on the "
            f"layout, such as {first!r}, which {reason}. The return value lists them all.",
            stacklevel=2,
        )
    sequence_first, check = _sequence_first(modules), TensorParallelCheck(model)
    for module, name in modules.items():
        set_site(module, None)
        if module not in sites:
            continue
        if name in left:
            if type(module) is nn.Dropout or (module in others and unreachable_dropout(module)):
                unreached[name] = "is skipped"
            continue
        site: object = module
        if module in plain:
            # The object stays, and with it hooks, ties and references from outside the model.
            change_class(module, KeyedDropout)
        else:
            set_site(module, site := FunctionalSite())
        vars(site).update(
            seed=seed,
            key_name=name,
            batch_dim=int(module in sequence_first) if batch_dim is None else batch_dim,
            pieces=pieces.get(name),
            flattened=name in merged,
            _unexamined=check,
        )
    return unreached
