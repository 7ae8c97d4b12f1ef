"""A folder of distributed checkpoints, in which each one is either whole or absent."""

from __future__ import annotations

import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

KEPT = 2


def gathered(value: Any) -> list[Any]:
    """Every rank's value. It also makes the ranks wait for each other."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Checkpoints:
    """Every rank makes one. `settings` is whatever must not change while a run is resumed."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings, self.draft = folder, settings, folder / "unfinished"
        for rank, theirs in enumerate(gathered(settings)):
            self._require_settings(theirs, f"Rank {rank} was started", "Start every rank alike")
        # On separate disks, each machine would quietly save only its own part of the model.
        mark = self.draft / gathered(uuid.uuid4().hex)[0]
        if dist.get_rank() == 0:
            mark.mkdir(parents=True)
        dist.barrier()
        if not all(gathered(mark.exists())):
            raise SystemExit(f"Not every machine sees rank 0's {folder}. Use a shared file system.")
        self._discard_draft()

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.folder.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        dcp.save(_state(model, optimizer) | {"settings": self.settings}, checkpoint_id=self.draft)
        # Every rank's file is on the disk by now, and a rename is all or nothing.
        if dist.get_rank() == 0:
            self.draft.rename(self.path(step))
        for old in self.steps()[:-KEPT] if dist.get_rank() == 0 else ():
            self.path(old).rename(self.draft)
            shutil.rmtree(self.draft)
        dist.barrier()

    def resume(self, model: nn.Module, optimizer: Optimizer) -> int:
        """Loads the newest checkpoint, whichever layout saved it, and returns its step, or 0."""
        step = gathered(max(self.steps(), default=0))[0]
        if step:
            path, saved = self.path(step), {"settings": dict(self.settings)}
            dcp.load(saved, checkpoint_id=path)
            self._require_settings(saved["settings"], f"{path} was trained", "Use another --out")
            dcp.load(state := _state(model, optimizer), checkpoint_id=path)
            weights, moments = state["model"], state["optimizer"]
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        return step

    def _discard_draft(self) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(self.draft)
        dist.barrier()

    def _require_settings(self, theirs: dict[str, Any], who: str, advice: str) -> None:
        for name, ours in self.settings.items():
            if theirs[name] != ours:
                raise SystemExit(f"{who} with --{name} {theirs[name]}, not {ours}. {advice}.")


def _state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """FP8 scales are among the model's buffers, and keyed random numbers have no state."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}
