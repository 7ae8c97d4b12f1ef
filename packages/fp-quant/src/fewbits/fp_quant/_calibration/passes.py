"""Plans the passes over the calibration inputs, and gathers a few weights' Hessians in each."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import Replay, blocks_of, intercepted
from .hessians import Hessian, Hessians
from .inputs import Input, Runner, call_runner, recording, run
from .loader import Loader
from .progress import Progress
from .streams import Streams, Substitute
from .watcher import Reader, Watcher

# Weights whose Hessians could together take more than this are spread over several passes.
PASS_BYTES = 2 << 30
# What a function gives the model is kept up to this size.
RECORDED_BYTES = 1 << 30

Use = Callable[[list[str], Iterable[Hessian]], None]
_Step = tuple[list[str], Iterable[Hessian]]


class _Fingerprints(dict[str, Tensor]):
    """For each weight, the summed magnitude of each of its input channels."""

    def add(self, reader: Reader, rows: Tensor) -> None:
        self[reader.name] = rows.abs().sum(0, dtype=torch.float32) + self.get(reader.name, 0)

    def check(self, whole_run: _Fingerprints, names: list[str]) -> None:
        if self.keys() != whole_run.keys() & names or not all(
            torch.allclose(sums, whole_run[name], rtol=1e-2, atol=0) for name, sums in self.items()
        ):
            raise ValueError("A block alone saw other inputs than in the whole model.")


def _checked(hessians: Hessians) -> Hessians:
    if name := hessians.first_not_finite():
        raise ValueError(
            f"quantize_model: during calibration, the inputs of {name!r} hold NaN or infinity, "
            "or are too large to square. Check the calibration inputs, and use bfloat16 or "
            "float32 if the model overflows float16."
        )
    return hessians


class Passes:
    """Each of ``weights`` gives a view of one of the model's own, with its inputs last."""

    def __init__(
        self,
        model: nn.Module,
        weights: dict[str, Callable[[], Tensor]],
        inputs: list[Input],
        loader: Loader,
    ) -> None:
        self._model, self._weights, self._inputs, self._loader = model, weights, inputs, loader
        self._expected = _Fingerprints()

    def _views(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._weights[name]() for name in names if name in self._weights}

    def run(self, use: Use, substitute: Callable[[list[str]], Substitute], done: Progress) -> None:
        """Calls ``use`` for each group of weights that ``done`` lacks, and which it must add there.

        Their Hessians are freed as it returns. ``substitute(names)`` is for one block's weights.
        """

        def steps() -> Iterator[_Step]:
            if done.is_chain:
                try:
                    clean, quantized = (Replay(self._model, self._inputs) for _ in range(2))
                    for block, names in blocks.items():
                        with self._loader.holding([block]):
                            yield from self._block(
                                block, names, (clean, quantized), substitute, done
                            )
                    if blocks and (rest := self._outside_blocks()):
                        yield from self._block(None, rest, (clean, quantized), substitute, done)
                    yield from self._unquantized(self._weights, done, clean)
                    return
                except ValueError:
                    # They are no chain, as in a U-Net, or the error will come again without them.
                    done.is_chain = False
                    del clean, quantized
            yield from self._unquantized(self._weights, done, None)

        with self._loader.on_demand():
            blocks = self._checked_plan()
            for names, hessians in steps():
                use(names, hessians)
                del hessians

    def _block(
        self,
        block: nn.Module | None,
        names: list[str],
        replays: tuple[Replay, Replay],
        substitute: Callable[[list[str]], Substitute],
        done: Progress,
    ) -> Iterator[_Step]:
        found = _Fingerprints()
        streams = Streams(replays, block, self._views(names), substitute(names), found.add)
        found.check(self._expected, names)
        for position, stage in enumerate(streams.stages):
            if stage[0] not in done.notes:
                yield stage, streams.measure(position)
        yield from self._unquantized(names, done, replays[0], block)
        streams.finish()

    def _unquantized(
        self,
        names: Iterable[str],
        done: Progress,
        replay: Replay | None,
        block: nn.Module | None = None,
    ) -> Iterator[_Step]:
        """Hessians of the inputs that those not yet done have in the unquantized model."""
        for group in self._within_budget([name for name in names if name not in done.notes]):
            absent = self._loader.absent.items()
            with self._loader.holding(b for b, held in absent if not set(held).isdisjoint(group)):
                yield group, self._measure(group, replay, block)

    def run_with(self, runner: Runner, use: Use) -> list[Input]:
        """``run`` without inputs. The runner is called once for each group of weights.

        If its first call shows inputs that do the same without it, those are returned instead.
        """
        for index, names in enumerate(self._within_budget(list(self._weights))):
            hessians, seen = Hessians(), _Fingerprints()
            with (
                recording(self._model, 0 if index else RECORDED_BYTES) as inputs,
                Watcher(self._views(() if index else self._weights), seen.add),
                Watcher(self._views(names), hessians.add),
            ):
                self._call(runner)
            if inputs and self._repeat(inputs, seen):
                return inputs
            use(names, _checked(hessians))
            del hessians
        return []

    def _call(self, runner: Runner) -> None:
        called = set[nn.Module]()
        with ExitStack() as stack:
            for module in self._model.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
            call_runner(runner, self._model)
        if not called:
            raise ValueError(
                "quantize_model: the calibration function did not run the model. A large "
                "model needs several calls, so the function must not use up an iterator."
            )

    def _repeat(self, inputs: list[Input], seen: _Fingerprints) -> bool:
        """They do not if the runner also calls parts of the model, or changes its state."""
        found = _Fingerprints()
        with suppress(ValueError), Watcher(self._views(self._weights), found.add):
            for index in range(len(inputs)):
                run(self._model, inputs, index)
            found.check(seen, list(self._weights))
            return True
        return False

    def _measure(
        self, names: list[str], replay: Replay | None, block: nn.Module | None
    ) -> Hessians:
        hessians, found = Hessians(), _Fingerprints()

        def see(reader: Reader, rows: Tensor) -> None:
            hessians.add(reader, rows)
            if index == 0:
                found.add(reader, rows)

        weights = self._views(names)
        for index in range(len(self._inputs)):
            if replay is None:
                with Watcher(weights, see):
                    run(self._model, self._inputs, index)
            else:
                replay.run(index, block, Watcher(weights, see))
                if index == 0:
                    found.check(self._expected, names)
        return _checked(hessians)

    def _checked_plan(self) -> dict[nn.Module, list[str]]:
        """A weight that is read outside its block's forward shows as NaN while it is absent."""
        if self._loader.absent:
            with suppress(ValueError):
                plan = self._plan()
                if all(sums.isfinite().all() for sums in self._expected.values()):
                    return plan
            warnings.warn(
                "The model fails with one block in memory at a time, so all of it is loaded.",
                stacklevel=1,
            )
            self._loader.load(self._loader.absent)
            self._expected.clear()
        return self._plan()

    def _plan(self) -> dict[nn.Module, list[str]]:
        """Runs the first input whole, to learn the order of the blocks and what each one reads."""
        calls: list[nn.Module] = []
        active: list[nn.Module] = []
        places: dict[str, set[tuple[nn.Module, ...]]] = {name: set() for name in self._weights}

        def call(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
            calls.append(block)
            active.append(block)
            try:
                with (
                    self._loader.holding([block]),
                    Watcher(self._views(absent.get(block, ())), see),
                ):
                    return forward(*args, **kw)
            finally:
                active.pop()

        def see(reader: Reader, rows: Tensor) -> None:
            self._expected.add(reader, rows)
            places[reader.name].add(tuple(active))

        blocks, absent = blocks_of(self._model), self._loader.absent
        with intercepted(blocks, call), Watcher(self._views(self._weights), see):
            run(self._model, self._inputs, 0)
        for name, found in places.items():  # a later input may reach what this one did not
            found.update((block,) for block in self._holders(name, blocks))
        # A block that runs twice or shares a weight is never skipped, and waits for the last pass.
        own: dict[nn.Module, list[str]] = {b: [] for b, n in Counter(calls).items() if n == 1}
        for name, found in places.items():
            inside = {block for place in found for block in place}
            for block in inside & own.keys():
                if found == {(block,)}:
                    own[block].append(name)
                else:
                    del own[block]
        return own

    def _holders(self, name: str, blocks: dict[nn.Module, nn.Module]) -> list[nn.Module]:
        parts = name.split(".")[:-1]
        parents = (self._model.get_submodule(".".join(parts[: i + 1])) for i in range(len(parts)))
        return [parent for parent in parents if parent in blocks]

    def _outside_blocks(self) -> list[str]:
        """Without embeddings: what corrects a tied output layer would spoil the lookups."""
        model, blocks = self._model, blocks_of(self._model)
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        outside = (name for name in self._weights if not self._holders(name, blocks))
        return [name for name in outside if model.get_parameter(name) not in tables]

    def _within_budget(self, names: list[str]) -> list[list[str]]:
        groups: list[list[str]] = []
        total = 0
        for name in names:
            *experts, _, inputs = self._weights[name]().shape
            size = 4 * math.prod(experts) * inputs**2
            if not groups or total + size > PASS_BYTES:
                groups.append([])
                total = 0
            groups[-1].append(name)
            total += size
        return groups
