"""Checkpoints that also free their outputs, which later operations have saved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _internals
from .._arguments import refuse_options
from .checkpoint import checkpoint

Result = TypeVar("Result")

# ``__get__`` stands for every attribute, such as the shape.
_NEED_NO_VALUES = "__get__", "__len__", "dim", "numel", "size", "stride", "untyped_storage"


class _Discarded(Tensor):
    """An output's class while it has no memory, since torch would read a null pointer."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _NEED_NO_VALUES:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if not isinstance(result, Tensor):
                return result
        raise RuntimeError(
            "CheckpointWithoutOutput: this output was discarded, and has no values until the "
            "backward pass. Call discard_output_and_register_recompute after its last use."
        )


class _Save(torch.autograd.Function):
    """Never differentiated. Reading what it saved makes the checkpoint around it recompute."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def _tensors(values: object) -> list[Tensor]:
    return [each for each in _internals.tree_leaves(values) if isinstance(each, Tensor)]


class CheckpointWithoutOutput:
    """One use of ``checkpoint``, whose outputs can be freed until the backward pass.

    An output that shares memory with an input needs ``retain_input_tensors``. With a
    ``ckpt_manager``, it is the manager that discards the outputs.
    """

    def __init__(
        self,
        fp8: object = False,
        ckpt_manager: CheckpointWithoutOutputManager | None = None,
        retain_input_tensors: bool = False,
    ) -> None:
        refuse_options("CheckpointWithoutOutput", fp8=fp8)
        self.ckpt_manager, self.retain_input_tensors = ckpt_manager, retain_input_tensors
        self._outputs: _Outputs | None = None

    def checkpoint(self, run_function: Callable[..., Result], *args: Any) -> Result:
        if torch.compiler.is_compiling():
            eager: Callable[..., Result] = torch.compiler.disable(self.checkpoint)
            return eager(run_function, *args)

        def run(*args: Any) -> tuple[Result, Tensor]:
            result = run_function(*args)
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            detached = (t.detach() for t in _tensors(result))
            return result, _Save.apply(anchor, *detached)  # type: ignore[no-untyped-call]

        first_node = _internals.next_node_number()
        result, saved = checkpoint(run, False, *args)
        inputs = {_internals.storage_id(t) for t in _tensors(args)}
        outputs = _tensors(result)
        if not self.retain_input_tensors and inputs & set(map(_internals.storage_id, outputs)):
            raise ValueError(
                "CheckpointWithoutOutput: an output shares its memory with an input, which the "
                "recomputation needs. Pass retain_input_tensors=True."
            )
        # Any other output may be a tensor that is still in use, or a wrapper such as a DTensor.
        own = {
            index: t
            for index, t in enumerate(outputs)
            if type(t) is Tensor
            and _internals.maker_number(t) >= first_node
            and _internals.storage_id(t) not in inputs
        }
        self._outputs = _Outputs(own, saved)
        if self.ckpt_manager is not None:
            self.ckpt_manager.add_checkpoint(self)
        return result

    def discard_output_and_register_recompute(self, hook_tensor: Tensor) -> None:
        """Frees the outputs' memory, and fills it again when ``hook_tensor`` gets its gradient.

        Until then reading an output is an error, so ``hook_tensor`` must be computed from every
        operation that saved them. If it needs no gradient, they are kept.
        """
        if self.ckpt_manager is None:
            _discard([self], hook_tensor)


class CheckpointWithoutOutputManager:
    """Discards the outputs of several checkpoints, of which one may read another's."""

    def __init__(self) -> None:
        self.checkpoints: list[CheckpointWithoutOutput] = []

    def add_checkpoint(self, ckpt: CheckpointWithoutOutput) -> None:
        self.checkpoints.append(ckpt)

    def discard_all_outputs_and_register_unified_recompute(self, hook_tensor: Tensor) -> None:
        """They are recomputed in the order in which they were added."""
        _discard(self.checkpoints, hook_tensor)


class _Outputs:
    def __init__(self, tensors: dict[int, Tensor], saved: Tensor) -> None:
        self.tensors = tensors
        self.writes = [_internals.in_place_writes(t) for t in tensors.values()]
        self.saved, self.undo = saved, contextlib.ExitStack()

    def require_discardable(self, hook_tensor: Tensor) -> None:
        tensors = self.tensors.values()
        if self.writes != [_internals.in_place_writes(t) for t in tensors]:
            problem = "an output was modified in place, which would be lost. Modify a clone"
        elif _internals.storage_id(hook_tensor) in map(_internals.storage_id, tensors):
            problem = "hook_tensor shares an output's memory. Pass the result of a later operation"
        else:
            return
        raise RuntimeError(f"CheckpointWithoutOutput: {problem}.")

    def discard(self) -> None:
        for t in self.tensors.values():
            t.untyped_storage().resize_(0)
            # A backward pass that would read it too early then raises an error, and does not crash.
            self.undo.enter_context(_internals.restoring_version(t))
            torch.autograd.graph.increment_version(t)
        for t in self.tensors.values():
            t.__class__ = _Discarded
            self.undo.callback(setattr, t, "__class__", Tensor)

    def restore(self) -> None:
        node: Any = self.saved.grad_fn
        recomputed = node.saved_tensors if self.tensors else ()
        for index, t in self.tensors.items():
            # Through the storage, so that saved views see it and autograd sees no write.
            source = recomputed[index].untyped_storage()
            t.untyped_storage().resize_(source.nbytes())
            t.untyped_storage().copy_(source)
        self.undo.close()


def _discard(checkpoints: Sequence[CheckpointWithoutOutput], hook_tensor: Tensor) -> None:
    pending = [each._outputs for each in checkpoints if each._outputs is not None]
    if len(pending) != len(checkpoints):
        raise RuntimeError("CheckpointWithoutOutput: call checkpoint() before each discarding.")
    for outputs in pending:
        outputs.require_discardable(hook_tensor)
    for each in checkpoints:
        each._outputs = None
    # When an outer checkpoint recomputes this code, the hook of that second run never fires.
    if not hook_tensor.requires_grad or _internals.backward_pass() is not None:
        return
    for outputs in pending:
        outputs.discard()

    def restore(gradient: Tensor) -> None:
        while pending:
            pending[0].restore()
            del pending[0]

    hook_tensor.register_hook(restore)
