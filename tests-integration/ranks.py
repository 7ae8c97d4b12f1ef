"""Starts the processes of distributed tests. Imports are their main cost, so they are paid once."""

import datetime
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import traceback
from pathlib import Path
from unittest import mock

import collector
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

PRELOADED = [
    "collector",
    "pytest",
    *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "run", "tensor.parallel")),
    "torch._dynamo",
    "peft",
    "transformers.models.llama.modeling_llama",
    *(f"fewbits.{name}" for name in ("dtype_guard", "fp_quant", "meta_init", "rng_tracker")),
    "fewbits.scaling_meta",
]
# Without a safe path, the checkout's kernels/ would pass for the PyPI package of that name.
ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}


@functools.cache
def warm_context():
    """Its processes have the slow imports done, one thread and no GPU."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    # Before Python 3.13 the server does not get this process's path.
    path = filter(None, (str(Path(collector.__file__).parent), os.environ.get("PYTHONPATH")))
    with mock.patch.dict(os.environ, ON_ONE_CORE, PYTHONPATH=os.pathsep.join(path)):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@functools.cache
def mesh_of(*shape):
    """All ranks in a row, or in a grid of dp by tp."""
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp") if shape[1:] else None)


def _run_rank(rank, ranks, scenarios, call, folder):
    faulthandler.enable()
    gc.freeze()  # A collection would copy every page that the ranks share.
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    for scenario in scenarios:
        torch.save(call(scenario, rank, folder), folder / f"{scenario.__name__}.{rank}")
        dist.barrier()
    dist.destroy_process_group()


def run_scenarios(scenarios, ranks, folder, call):
    """Has each of some gloo ranks run `call(scenario, rank, folder)` for every scenario in turn.

    Returns a function from a scenario to its ranks' results, which fails unless all of them ended.
    """
    warm_context()
    arguments, failure = (ranks, scenarios, call, folder), None
    try:
        torch.multiprocessing.start_processes(
            _run_rank, arguments, ranks, start_method="forkserver"
        )
    except torch.multiprocessing.ProcessRaisedException:
        failure = traceback.format_exc()  # The scenarios before it still count.

    def results_of(scenario):
        paths = [folder / f"{scenario.__name__}.{rank}" for rank in range(ranks)]
        assert all(path.exists() for path in paths), f"It or an earlier one failed:\n{failure}"
        return [torch.load(path) for path in paths]

    return results_of
