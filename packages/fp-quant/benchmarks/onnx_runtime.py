"""ONNX Runtime's 4-bit matmul, MatMulNBits."""

from __future__ import annotations

import functools
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from timing import Layer, Repeated, Work, copy_count
from torch import Tensor

_BLOCK = 32
_INT8_ACTIVATIONS = 4  # the fastest accuracy_level
_MEMORY_BOUND_ROWS = 16


def int4_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from 1 to 15, in which 8 is zero, and a scale for each block of 32."""
    blocks = weight.float().view(len(weight), -1, _BLOCK)
    scales = blocks.abs().amax(-1, keepdim=True) / 7
    return (blocks / scales).round().int() + 8, scales


def _session(codes: Tensor, scales: Tensor, copies: int) -> Any:
    """One graph that multiplies its input by each copy of the weight."""
    rows, cols = len(codes), codes.shape[1] * _BLOCK
    stored = {"codes": (codes[..., ::2] | codes[..., 1::2] << 4).byte(), "scales": scales.flatten()}
    shape = {"K": cols, "N": rows, "bits": 4, "block_size": _BLOCK}
    nodes, weights, outputs = [], [], []
    for index in range(copies):
        weights += [numpy_helper.from_array(t.numpy(), f"{n}{index}") for n, t in stored.items()]
        names = ["x", f"codes{index}", f"scales{index}"], [f"y{index}"]
        nodes.append(
            helper.make_node(
                "MatMulNBits",
                *names,
                domain="com.microsoft",
                accuracy_level=_INT8_ACTIVATIONS,
                **shape,
            )
        )
        outputs.append(helper.make_tensor_value_info(f"y{index}", TensorProto.FLOAT, ["m", rows]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", cols])
    graph = helper.make_graph(nodes, "linear", [x], outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The optimizer could merge the copies, and idle threads would spin in the others' turns.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def linear(weight: Tensor) -> Layer:
    """A run covers all the copies, so that its threads start once, as they do in a model."""
    session = functools.cache(functools.partial(_session, *int4_blocks(weight)))

    def layer(x: Tensor) -> Work:
        copies = copy_count(weight.numel() * 5 / 8) if len(x) <= _MEMORY_BOUND_ROWS else 2
        run = functools.partial(session(copies).run, None, {"x": x.float().numpy()})
        return Repeated(lambda: torch.from_numpy(run()[-1]), copies)

    return layer
