"""ggml's kernels through ctypes, from a llama-cpp-python that was built with GGML_NATIVE=ON."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from timing import Layer, Work, cold_copies, cycling
from torch import Tensor

_TYPES = {"fp32": 0, "q4_0": 2, "q8_0": 8, "mxfp4": 39, "nvfp4": 40}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda level, text, data: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_int64 * 16))


_SIGNATURES: dict[str, list[Any]] = {  # the result, then the arguments
    "init": [c_void_p, _InitParams],
    "free": [None, c_void_p],
    "row_size": [c_size_t, c_int, c_int64],
    "quantize_chunk": [c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p],
    "new_tensor_2d": [c_void_p, c_void_p, c_int, c_int64, c_int64],
    "mul_mat": [c_void_p, c_void_p, c_void_p, c_void_p],
    "new_graph_custom": [c_void_p, c_void_p, c_size_t, c_bool],
    "build_forward_expand": [None, c_void_p, c_void_p],
    "graph_plan": [_Plan, c_void_p, c_int, c_void_p],
    "graph_compute": [c_int, c_void_p, ctypes.POINTER(_Plan)],
    "backend_cpu_repack_buffer_type": [c_void_p],
    "backend_cpu_buffer_type": [c_void_p],
    "backend_cpu_buffer_from_ptr": [c_void_p, c_void_p, c_size_t],
    "backend_tensor_alloc": [c_int, c_void_p, c_void_p, c_void_p],
    "backend_alloc_ctx_tensors_from_buft": [c_void_p, c_void_p, c_void_p],
    "backend_buffer_free": [None, c_void_p],
    "backend_tensor_set": [None, c_void_p, c_void_p, c_size_t, c_size_t],
}


@functools.cache
def _library() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise SystemExit("The benchmark needs llama-cpp-python; `nox -s bench` builds it.")
    library = ctypes.CDLL(str(min((Path(package.origin).parent / "lib").glob("libggml-cpu.*"))))
    library.ggml_log_set(_SILENCE, None)
    library.ggml_cpu_init()
    return library


@functools.cache
def _function(name: str) -> Any:
    if name == "backend_cpu_repack_buffer_type":  # exported only under its C++ name
        function = _library()[f"_Z{len(name) + 5}ggml_{name}v"]
    else:
        function = _library()[f"ggml_{name}"]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def _call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


def has_avx2() -> bool:
    """With it, mxfp4 has a repacked layout as q4_0 does."""
    return bool(_library().ggml_cpu_has_avx2())


def quantize(weight: Tensor, scheme: str) -> Tensor:
    """Takes fp32, ggml's only input, and splits the rows over torch's number of threads."""
    (rows, cols), kind, threads = weight.shape, _TYPES[scheme], torch.get_num_threads()
    packed = torch.empty(rows, _call("row_size", kind, cols), dtype=torch.uint8)

    def part(source: Tensor, target: Tensor) -> None:
        _call(
            "quantize_chunk", kind, source.data_ptr(), target.data_ptr(), 0, len(source), cols, None
        )

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(part, weight.chunk(threads), packed.chunk(threads)))
    return packed


def _over(tensor: int, memory: Tensor) -> None:
    buffer = _call("backend_cpu_buffer_from_ptr", memory.data_ptr(), memory.nbytes)
    _call("backend_tensor_alloc", buffer, tensor, memory.data_ptr())


class _Context:
    """Room for a few tensors and a graph, and the memory that they point to."""

    def __init__(self, *alive: object) -> None:
        self.address, self._alive = _call("init", _InitParams(1 << 14, None, True)), alive
        weakref.finalize(self, _call, "free", self.address)


def linear(weight: Tensor, scheme: str, *, repack: bool = False) -> Layer:
    """``repack`` gives the interleaved layout that llama.cpp switches to when it loads a model.

    Graphs, plans and the fp32 input are made ahead, outside the timed call.
    """
    (rows, cols), packed = weight.shape, quantize(weight.float(), scheme)
    storage = _call("backend_cpu_repack_buffer_type" if repack else "backend_cpu_buffer_type")

    def store() -> tuple[_Context, int]:
        context = _Context()
        matrix = _call("new_tensor_2d", context.address, _TYPES[scheme], cols, rows)
        buffer = _call("backend_alloc_ctx_tensors_from_buft", context.address, storage)
        weakref.finalize(context, _call, "backend_buffer_free", buffer)
        _call("backend_tensor_set", matrix, packed.data_ptr(), 0, packed.nbytes)
        return context, matrix

    copies = cold_copies(store, packed.nbytes)

    def layer(x: Tensor) -> Work:
        x, out = x.float(), torch.empty(len(x), rows)
        scratch = torch.empty(2 * x.nbytes + (1 << 20), dtype=torch.uint8)

        def prepare(owner: _Context, matrix: int) -> tuple[int, _Plan, _Context]:
            context = _Context(owner, x, scratch)
            inputs = _call("new_tensor_2d", context.address, _TYPES["fp32"], cols, len(x))
            matmul = _call("mul_mat", context.address, matrix, inputs)
            _over(inputs, x)
            _over(matmul, out)
            graph = _call("new_graph_custom", context.address, 8, False)
            _call("build_forward_expand", graph, matmul)
            plan = _call("graph_plan", graph, torch.get_num_threads(), None)
            if plan.work_size > scratch.nbytes:
                raise RuntimeError(f"ggml wants {plan.work_size} bytes of scratch memory.")
            plan.work_data = scratch.data_ptr()
            return graph, plan, context

        def run(prepared: tuple[int, _Plan, _Context]) -> Tensor:
            _call("graph_compute", *prepared[:2])
            return out

        return cycling(run, [prepare(*each) for each in copies])

    return layer
