"""Turns a model's nn.Dropout modules into keyed ones."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.hooked_forward import change_class, runs_class_forward
from fewbits.kernels._shared.patterns import NameIndex
from fewbits.kernels._shared.protocol import is_dtensor

from .._arguments import integer
from .._keyed.keys import digest, key
from .._keyed.ops import drop_shard
from .._keyed.shards import Shard, like_dtensor, locate
from .._megatron.layout import splits_samples
from .inspection import is_tensor_parallel, unreachable_dropout
from .names import matching, module_names, require_distinct, skipped
from .steps import Step, next_call

_OPERATION = "key_dropout"


@functools.cache
def _multiplier(axis: int) -> int:
    return int.from_bytes(digest(0, "row", axis), "little") >> 1 | 1


def _row_ids(samples: Tensor, shard: Shard, batch_dim: int, device: torch.device) -> Tensor:
    """A stored format: a sum of the sample's id and the other indices, each times a constant.

    Counting rows instead would make a sample's mask depend on how far its batch was padded.
    """
    rows = torch.zeros((), dtype=torch.int64, device=device)
    for dim in range(len(shard.shape) - 1):
        indices = shard.indices(dim, device)
        if dim == batch_dim:
            indices = samples.to(device)[indices]
        axis = 0 if dim == batch_dim else dim + (dim < batch_dim)
        rows = rows.unsqueeze(-1) + indices * _multiplier(axis)
    return rows & (2**63 - 1)


class _TensorParallelCheck:
    """Whether a model is tensor-parallel. Its modules share one walk over it in each step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._passed_in: Step | None = None

    def finds_tensor_parallelism(self, step: Step) -> bool:
        if self._passed_in is not step:
            model = self._model()
            if model is not None and is_tensor_parallel(model):
                return True
            self._passed_in = step
        return False


class KeyedDropout(nn.Dropout):
    seed: int
    key_name: str
    batch_dim: int
    pieces: dict[int, int] | None
    # The model may be parallelized after key_dropout, so it is examined at the first call.
    _unexamined: _TensorParallelCheck | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        x = input.unsqueeze(-1) if self.batch_dim == input.ndim - 1 else input
        if torch.compiler.is_compiling():
            # The count of calls and the log of tickets must not be frozen into a graph.
            output: Tensor = torch.compiler.disable(self._drop)(x)
        else:
            output = self._drop(x)
        output = output if x is input else output.squeeze(-1)
        return input.copy_(output) if self.inplace else output

    def _drop(self, x: Tensor) -> Tensor:
        self._require_usable(x)
        step, index = next_call(self.key_name)
        local, shard = self._locate(x, step)
        samples = step.samples
        if x.shape[self.batch_dim] != len(samples):
            raise ValueError(
                f"The keyed dropout {self.key_name!r} got shape {tuple(x.shape)}, whose dimension "
                f"{self.batch_dim} should hold the step's {len(samples)} samples. Correct the ids "
                "or key_dropout's batch_dim, or skip this module."
            )
        rows = _row_ids(samples, shard, self.batch_dim, local.device)
        call_key = key(self.seed, f"dropout:{self.key_name}", step.number, index)
        output = drop_shard(local, shard, self.p, call_key, rows)
        return like_dtensor(output, x) if is_dtensor(x) else output

    def _require_usable(self, x: Tensor) -> None:
        who = f"The keyed dropout {self.key_name!r}"
        if x.is_nested or x.ndim <= self.batch_dim:
            raise ValueError(f"{who} needs a dense input with a dimension {self.batch_dim}.")
        if torch.jit.is_tracing() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(
                f"{who} cannot be traced or captured in training mode: every replay would repeat "
                "this mask. Use torch.compile."
            )

    def _locate(self, x: Tensor, step: Step) -> tuple[Tensor, Shard]:
        who = f"The keyed dropout {self.key_name!r}"
        if is_dtensor(x):
            return locate(who, x)
        model = self._unexamined
        if self.pieces is None and (
            splits_samples() or (model is not None and model.finds_tensor_parallelism(step))
        ):
            raise ValueError(
                f"{who} got a plain tensor under tensor or context parallelism, and cannot tell "
                "whether it is a shard. "
                f"Give key_dropout sharded={{{self.key_name!r}: {{dim: rank}}}} if it "
                f"is, or sharded={{{self.key_name!r}: {{}}}} if it is whole."
            )
        self._unexamined = None
        if not self.pieces:
            return locate(who, x)
        offset = [0] * x.ndim
        for dim, piece in self.pieces.items():
            if not -x.ndim <= dim < x.ndim or dim % x.ndim == self.batch_dim:
                raise ValueError(
                    f"{who} is sharded along dimension {dim}, which must be one of its input's "
                    f"{x.ndim} and not the batch's."
                )
            offset[dim] = piece * x.shape[dim]
        reach = [first + size for first, size in zip(offset, x.shape, strict=True)]
        return locate(who, x, reach, offset)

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
) -> dict[str, str]:
    """Makes every nn.Dropout keyed, in place. Returns the dropout it cannot key, with reasons.

    A mask then depends on the seed, the module's name, the step and sample ids of ``dropout_step``,
    the module's earlier calls in that step, and the position within the sample.

    ``batch_dim`` is 0 by default, or 1 in torch's sequence-first transformer layers. ``sharded``
    maps globs of modules that get plain shards to {dimension: which of the equal pieces this rank
    has}; the last match wins. ``names`` maps modules to their names in the whole model, if this is
    a part.
    """
    seed = integer(_OPERATION, "seed", seed)
    if batch_dim is not None:
        batch_dim = integer(_OPERATION, "batch_dim", batch_dim, least=0)
    modules = module_names(_OPERATION, model, names)
    plain = {m: name for m, name in modules.items() if type(m) in (nn.Dropout, KeyedDropout)}
    require_distinct(_OPERATION, plain.values())
    left = skipped(_OPERATION, skip, plain.values())
    pieces: dict[str, dict[int, int]] = {}
    index = NameIndex(plain.values())
    for pattern, dims in (sharded or {}).items():
        if not isinstance(dims, Mapping):
            raise TypeError(f"{_OPERATION}: sharded[{pattern!r}] must be a dict, not {dims!r}.")
        checked = {
            integer(_OPERATION, "a dimension", dim): integer(_OPERATION, "a piece", piece, least=0)
            for dim, piece in dims.items()
        }
        pieces |= dict.fromkeys(matching(_OPERATION, "sharded", pattern, index), checked)

    reasons = {name: unreachable_dropout(m) for m, name in modules.items() if m not in plain}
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
    sequence_first, check = _sequence_first(modules), _TensorParallelCheck(model)
    for module, name in plain.items():
        if name in left:
            if type(module) is nn.Dropout:
                unreached[name] = "is skipped"
            continue
        # The object stays, and with it hooks, ties and references from outside the model.
        change_class(module, KeyedDropout)
        vars(module).update(
            seed=seed,
            key_name=name,
            batch_dim=int(module in sequence_first) if batch_dim is None else batch_dim,
            pieces=pieces.get(name),
            _unexamined=check,
        )
    return unreached
