import pytest
import torch
from samples import NAMED, assert_same_bits, weights

from fewbits.kernels import (
    E2M1,
    E4M7,
    E8M0,
    decode,
    dequantize_blocks,
    encode,
    packed_linear,
    quantize_blocks,
)

ops = torch.ops.fewbits


@pytest.mark.parametrize("fmt", [E2M1, E4M7, E8M0], ids=str)
def test_codec_ops_pass_opcheck(fmt, device):
    x = weights(5, 7).abs().T.to(device)
    torch.library.opcheck(ops.encode.default, (x, str(fmt)))
    torch.library.opcheck(ops.decode.default, (encode(x, fmt), str(fmt), torch.bfloat16))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp6", "fp8-block"])
def test_block_ops_pass_opcheck(name, device):
    scheme, weight = next(s for s in NAMED if str(s) == name), weights(40, 40).to(device)
    packed = (name, *quantize_blocks(weight, scheme)[0][1:])
    torch.library.opcheck(ops.quantize.default, (weight.T, name, True))
    torch.library.opcheck(ops.dequantize.default, (torch.float16, *packed))
    x, bias = (weights(*shape).to(device).requires_grad_() for shape in [(2, 3, 40), (40,)])
    for transposed in False, True:
        torch.library.opcheck(ops.linear.default, (x, bias, transposed, *packed))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_op_traces_into_one_graph(dynamic, device):
    def everything(x, weight):
        packed, amax = quantize_blocks(weight, NAMED[0], scales="search")
        rounded = decode(encode(weight, E2M1), E2M1)
        return packed_linear(x, packed), dequantize_blocks(packed), rounded, amax

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic)
    results = []
    for function in everything, compiled:
        x = weights(3, 40).to(device).requires_grad_()
        outputs = function(x, weights(6, 40).to(device))
        outputs[0].sum().backward()
        results.append((*outputs, x.grad))
    for expected, actual in zip(*results, strict=True):
        assert_same_bits(actual.detach(), expected.detach())


def test_meta_tensors_get_shapes():
    packed, _ = quantize_blocks(torch.empty(6, 41, device="meta"), NAMED[0])
    assert (packed.codes.shape, packed.scales.shape) == ((6, 21), (6, 3))
    assert packed_linear(torch.empty(2, 41, device="meta"), packed).shape == (2, 6)
