"""One rank of examples/train_llama.py, which records its first weights and can be made to fail.

Run by torchrun, as: training_rank.py NOTES FAULT ARGUMENT...
"""

import contextlib
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import torch

from fewbits import rng_tracker

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import checkpoints
import train_llama

NOTES, FAULT, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
FILE_EVENTS = "open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"


def around(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def record_weights(resume, self, model, optimizer):
    weights = {name: p.full_tensor().detach().cpu() for name, p in model.named_parameters()}
    torch.save(weights, NOTES / f"weights.{RANK}")
    return resume(self, model, optimizer)


def kill_the_job():
    others = {int(path.suffix[1:]) for path in NOTES.glob("pid.*")} - {os.getpid()}
    for pid in os.getppid(), *others, os.getpid():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def strike(blow, pattern, count):
    """At the start of the count-th step, file operation or tensor's write that matches."""
    matches = itertools.count(1)

    def event(words):
        if re.search(pattern, words) and next(matches) == count:
            os.write(1, f"Struck at: {words}\n".encode())
            blow()

    def on_audit(name, args):
        # Removing a folder names its files relative to it.
        if name in FILE_EVENTS and re.search(r"/out\b|^[\w.]*(distcp|metadata)$", str(args[0])):
            event(f"{name} {str(args[0]).rpartition('/out/')[2]}")

    sys.addaudithook(on_audit)
    around(torch, "save", lambda save, *args, **kwargs: event("write") or save(*args, **kwargs))
    around(rng_tracker, "dropout_step", lambda enter, n, ids: event(f"step {n}") or enter(n, ids))


def ignore_the_shards_place(key_dropout, model, seed, sharded):
    return key_dropout(model, seed, sharded={name: {} for name in sharded})


def number_the_samples_locally(dropout_step, step, samples):
    """Backwards, or the first rank's local ids would be its global ones, and its masks right."""
    return dropout_step(step, range(len(samples))[::-1])


def lose_the_optimizer(set_state_dict, model, optimizer, **state):
    set_state_dict(model, optimizer, **state)
    optimizer.state.clear()


BLOWS = {
    "kill-job": kill_the_job,
    "kill-rank": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze-rank": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
MISTAKES = {
    "masks-by-local-column": (rng_tracker, "key_dropout", ignore_the_shards_place),
    "masks-by-local-sample": (rng_tracker, "dropout_step", number_the_samples_locally),
    "lost-optimizer": (checkpoints, "set_state_dict", lose_the_optimizer),
}

(NOTES / f"pid.{os.getpid()}").touch()
if torch.cuda.is_available():  # Attention's backward pass does not repeat otherwise.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
around(checkpoints.Checkpoints, "resume", record_weights)
if FAULT in MISTAKES:
    around(*MISTAKES[FAULT])
elif FAULT != "none":
    blow, victim, pattern, count = FAULT.split(":")
    if int(victim) == RANK:
        strike(BLOWS[blow], pattern, int(count))
train_llama.main(sys.argv[3:])
