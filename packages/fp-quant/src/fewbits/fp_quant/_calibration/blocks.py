"""Runs a model one block at a time, through the model's own forward.

Every run starts at the top, so that masks, positions and the like are the model's own. Blocks that
are done hand back their remembered output at once, and the run ends with the block being measured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._internals import tree_map_only
from .inputs import Input, run


def blocks_of(module: nn.Module) -> dict[nn.Module, nn.Module]:
    """The entries with weights of the outermost ModuleLists and Sequentials, each with its list."""
    blocks: dict[nn.Module, nn.Module] = {}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if not is_list or isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks |= blocks_of(child)
        elif any(parameter.ndim >= 2 for parameter in child.parameters()):
            blocks[child] = module
    return blocks


@contextmanager
def intercepted(blocks: Iterable[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """Each block's forward becomes ``call(block, forward, *args, **kwargs)``."""
    with ExitStack() as stack:
        for block in blocks:
            attributes = vars(block)
            if "forward" in attributes:
                stack.callback(attributes.update, forward=block.forward)
            else:
                stack.callback(attributes.pop, "forward", None)
            attributes["forward"] = partial(call, block, block.forward)
        yield


class Reached(BaseException):
    """Ends a run early. Not an Exception, which a model might catch."""


def nan_placeholder(tensor: Tensor) -> Tensor:
    """Takes no memory, and shows if a later block needed the values after all."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.new_full((), torch.nan).expand(tensor.shape)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor if 0 in tensor.stride() else tensor.clone()


class Replay:
    """For each input, remembers the output of the latest block of each list."""

    def __init__(self, model: nn.Module, inputs: list[Input]) -> None:
        self.model, self._inputs, self._lists = model, inputs, blocks_of(model)
        self._outputs: list[dict[nn.Module, Any]] = [{} for _ in inputs]

    def __len__(self) -> int:
        return len(self._inputs)

    def run(
        self, index: int, until: nn.Module | None, watcher: AbstractContextManager[Any]
    ) -> list[Any]:
        """Watches one block, or the whole run. If that ended, the list holds its output or None."""
        results: list[Any] = []
        waiting = dict(self._outputs[index])

        def call(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
            if block in waiting:
                return tree_map_only(Tensor, _fresh, waiting.pop(block))
            if block is not until:
                return forward(*args, **kw)
            with watcher:
                results.append(forward(*args, **kw))
            raise Reached

        with ExitStack() as stack:
            stack.enter_context(intercepted([*waiting, *([] if until is None else [until])], call))
            stack.enter_context(suppress(Reached))
            if until is None:
                with watcher:
                    run(self.model, self._inputs, index)
                return [None]
            run(self.model, self._inputs, index)
        return results

    def remember(self, index: int, block: nn.Module, results: list[Any]) -> None:
        """Takes what ``run`` returned, so that the block need never run again."""
        if not results:
            return
        outputs = self._outputs[index]
        if earlier := [done for done in outputs if self._lists[done] is self._lists[block]]:
            outputs[earlier[-1]] = tree_map_only(Tensor, nan_placeholder, outputs[earlier[-1]])
        outputs[block] = results[0]
