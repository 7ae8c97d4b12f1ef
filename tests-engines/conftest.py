import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest


def _call(function, *arguments):
    module = importlib.import_module("vllm_on_cpu")
    try:
        return getattr(module, function)(*arguments)
    except Exception:  # not all of vLLM's exceptions can be pickled
        raise RuntimeError(f"vLLM failed:\n{traceback.format_exc(-4)}") from None


@pytest.fixture(scope="session")
def vllm():
    """Calls a function of vllm_on_cpu.py, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda *call: worker.submit(_call, *call).result()


@pytest.fixture(scope="session")
def llama_cpp_source():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE must name llama.cpp's source, as it does in nox -s engines")
    return Path(os.environ["LLAMA_CPP_SOURCE"]).resolve()
