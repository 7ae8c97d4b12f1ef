"""Runs examples/train_llama.py, or any script, under torchrun agents on the loopback interface."""

import contextlib
import gc
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from ranks import ON_ONE_CORE, warm_context
from torch.distributed import run as torchrun

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_llama.py"
PROBED = Path(__file__).with_name("training_rank.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
PATIENCE = 600  # seconds, after which a job counts as hung


class Job(NamedTuple):
    out: Path
    notes: Path
    exit_codes: list[int]
    output: str

    @property
    def curve(self):
        """For each step that it ran: the loss and the gradient norm."""
        lines = re.findall(r"^step +(\d+)  loss (\S+)  gradient norm (\S+)$", self.output, re.M)
        return {int(step): (float(loss), float(norm)) for step, loss, norm in lines}

    def succeeded(self):
        assert not any(self.exit_codes), self.output
        return self


def _hold_ranks_until_all_are_forked(barrier):
    """The agent's store looks up each rank that connects, under a lock of glibc's resolver.

    A rank that is forked at that moment inherits the lock as taken, and waits for it forever.
    """
    agent = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.getppid() == agent and barrier.wait())


def _agent(arguments, environment, log, barrier):
    """With a barrier for all hosts' ranks, the agent forks its own instead of starting Python."""
    os.setsid()
    gc.freeze()  # A collection would copy every page that the ranks share.
    with log.open("a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    os.environ.clear()
    os.environ.update(environment)
    if barrier is not None:
        _hold_ranks_until_all_are_forked(barrier)
        torchrun.main(["--start-method=fork", "--run-path", *arguments])
    else:
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *arguments])


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _environment(device, host, ranks):
    environment = os.environ | ON_ONE_CORE | LOOPBACK
    del environment["PYTHONSAFEPATH"]  # The example imports the modules beside it.
    if device != "cpu":
        everyone = ",".join(map(str, range(torch.cuda.device_count())))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", everyone).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[host * ranks :][:ranks])
    return environment


def run_under_torchrun(device, ranks, notes, *script):
    arguments = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    arguments += [f"--log-dir={notes}", *map(str, script)]
    barrier = warm_context().Barrier(ranks) if device == "cpu" else None
    call = arguments, _environment(device, 0, ranks), notes / "log", barrier
    agent = warm_context().Process(target=_agent, args=call)
    agent.start()
    try:
        agent.join(PATIENCE)
    finally:
        _end([agent], notes)
    assert agent.exitcode == 0, (notes / "log").read_text()


def launch(device, out, ranks, *options, fault="none", hosts=1, as_typed=False, extra=None):
    """Runs a job of `hosts` agents with `ranks` ranks in all, and waits for its end.

    On a CPU, agents and ranks are forks of a process that has done the imports, unless `as_typed`
    asks for the user's very command. `extra` maps a host to options of its own.
    """
    if device != "cpu" and ranks > torch.cuda.device_count():
        pytest.skip(f"NCCL needs a GPU for each of {ranks} ranks")
    notes, agents = Path(tempfile.mkdtemp(dir=out.parent)), []
    script = [EXAMPLE] if as_typed else [PROBED, notes, fault]
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    if hosts > 1:
        meeting = [f"--nnodes={hosts}", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    barrier = warm_context().Barrier(ranks) if device == "cpu" and not as_typed else None
    try:
        for host in range(hosts):
            arguments = [*meeting, f"--node-rank={host}", f"--nproc-per-node={ranks // hosts}"]
            arguments += [f"--log-dir={notes}", *script, "--out", out, *options]
            arguments += (extra or {}).get(host, [])
            environment = _environment(device, host, ranks // hosts)
            call = list(map(str, arguments)), environment, notes / f"log.{host}", barrier
            agents.append(warm_context().Process(target=_agent, args=call))
            agents[-1].start()
        deadline = time.monotonic() + PATIENCE
        # A frozen rank never ends, and so neither does its agent. It stands for a dead machine.
        awaited = agents[:1] if fault.startswith("freeze") else agents
        for agent in awaited:
            agent.join(max(deadline - time.monotonic(), 0))
        exit_codes = [agent.exitcode for agent in awaited]
    finally:
        _end(agents, notes)
    output = "".join(path.read_text() for path in sorted(notes.glob("log.*")))
    assert None not in exit_codes, f"The job hung:\n{output}"
    return Job(out, notes, exit_codes, output)


def _end(agents, notes):
    if not any(agent.is_alive() for agent in agents):
        return
    # torchrun gives each rank that it starts as a command a session of its own.
    for leader in [int(path.suffix[1:]) for path in notes.glob("pid.*")]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
    for agent in agents:
        agent.terminate()
        agent.join(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(agent.pid, signal.SIGKILL)
        agent.join()
