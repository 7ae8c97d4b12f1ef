import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import SCHEMES, packed_bytes, saved_for_backward
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fewbits.fp_quant import QuantizedTensor, quantize
from fewbits.fp_quant._tensor import quantized

READS = {
    "sum": lambda w: w.sum(0),
    "arithmetic": lambda w: 2 * w + w,
    "row": lambda w: w[3],
    "rows": lambda w: w[2:-1],
    "columns": lambda w: w[:, 3:9:2],
    "no rows": lambda w: w[4:2],
    "gather": lambda w: w[torch.tensor([4, 1])],
    "transpose": lambda w: w.T.contiguous(),
    "transposed rows": lambda w: w.t()[5:9],
    "view": lambda w: w.view(-1)[7:50].view(1, -1),
    "reshape": lambda w: w.T.reshape(-1),
    "cat": lambda w: torch.cat([w, w]),
    "chunk": lambda w: torch.cat(w.chunk(4)[::-1]),
    "split columns": lambda w: w.split([30, 10], dim=1)[1],
    "split by size": lambda w: w.split(split_size=4)[1],
    "unbind": lambda w: w.unbind()[2],
    "embedding": lambda w: F.embedding(torch.tensor([5, 0]), w),
    "on the left": lambda w: w @ torch.eye(40),
    "as an input": lambda w: F.linear(w, torch.eye(40)),
    "scaled addmm": lambda w: torch.addmm(torch.ones(6), torch.eye(40), w.T, beta=2, alpha=4),
    "broadcast bias": lambda w: F.linear(torch.eye(40), w, torch.ones(1)),
    "integers": lambda w: w.to(torch.int32),
    "double": lambda w: F.linear(torch.eye(40).double(), w.double()),
    "like": lambda w: torch.ones_like(w).add_(1),
    "copied out": lambda w: torch.empty(6, 40).copy_(w),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.from_numpy(np.asarray(w) + w.numpy() + w[1].numpy()),
    "item": lambda w: torch.tensor([w[1, 2].item(), float(f"{w[1, 2]:.2f}")]),
}

WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.zero_(),
    "data setter": lambda w: setattr(w, "data", torch.zeros(6, 40)),
    "other values as data": lambda w: setattr(w, "data", quantize(torch.ones(6, 40), "nvfp4")),
    "item": lambda w: w.__setitem__((0, 0), 1.0),
    "row": lambda w: w.__setitem__(0, torch.zeros(40)),
    "mask": lambda w: w.__setitem__(torch.ones(6, 40, dtype=torch.bool), 0.0),
    "through a row": lambda w: w[0].zero_(),
    "through views": lambda w: w.view(-1)[3:].unsqueeze(0).fill_(1),
    "through reshape": lambda w: w.reshape(-1).zero_(),
    "through flatten": lambda w: w.flatten().zero_(),
    "through a transpose": lambda w: w.T.zero_(),
    "through a chunk": lambda w: w.chunk(2, dim=1)[0].zero_(),
    "plain copy": lambda w: w.copy_(torch.zeros(6, 40)),
    "copy into a part": lambda w: w[:3].copy_(quantize(torch.ones(3, 40), "nvfp4")),
    "out": lambda w: torch.add(torch.ones(6, 40), 1, out=w),
    "foreach": lambda w: torch._foreach_add_([w], 1.0),
    "init": lambda w: torch.nn.init.normal_(w),
}


@pytest.fixture
def weight():
    return quantize(torch.randn(6, 40), "nvfp4")


@pytest.fixture
def never_dequantizes(monkeypatch):
    return lambda: monkeypatch.setattr(quantized, "dequantize_blocks", None)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_any_read_sees_the_dequantized_values(weight, grad_mode, read):
    result, expected = read(weight), read(weight.dequantize())
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_raises_and_changes_nothing(weight, grad_mode, write):
    for tensor in weight, weight.clone():  # made outside the mode, and inside
        with pytest.raises(RuntimeError, match="read-only"):
            write(tensor)
        assert packed_bytes(tensor) == packed_bytes(weight)


def test_copy_takes_its_like_and_nothing_else(weight, grad_mode):
    other = quantize(torch.randn(6, 40), "nvfp4")
    assert packed_bytes(weight.copy_(other)) == packed_bytes(other)
    for unlike in quantize(torch.ones(6, 40), "mxfp4"), quantize(torch.ones(40, 6), "nvfp4").T:
        with pytest.raises(RuntimeError, match="must agree"):
            weight.copy_(unlike)


PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "matmul": lambda x, w, b: x @ w.T + b,
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.t()),
    "other way": lambda x, w, b: (x[..., :6] + b) @ w,
    "rows": lambda x, w, b: F.linear(x, w[2:4], b[2:4]),
    "chunk": lambda x, w, b: F.linear(x, w.chunk(3)[1], b[2:4]),
    "cast": lambda x, w, b: F.linear(x, w.half().to(x.dtype).contiguous(), b),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_products_are_fused(weight, grad_mode, never_dequantizes, product):
    x, bias = torch.randn(2, 3, 40), torch.randn(6)
    expected = product(x, weight.dequantize().as_subclass(Uncastable), bias)
    never_dequantizes()
    torch.testing.assert_close(product(x, weight, bias), expected.as_subclass(torch.Tensor))


class Uncastable(torch.Tensor):
    """A cast of a quantized tensor rounds nothing, so neither may its oracle's."""

    def half(self):
        return self


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_gradients_are_the_dequantized_layers_and_keep_no_plain_weight(weight, product):
    x, bias = torch.randn(2, 5, 40, requires_grad=True), torch.randn(6, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(product(x, w, bias).sum(), (x, bias))
        for w in (weight, weight.dequantize().as_subclass(Uncastable))
    )
    torch.testing.assert_close(list(ours), [t.as_subclass(torch.Tensor) for t in theirs])
    assert not saved_for_backward(lambda: product(x, weight, bias)) & {(6, 40), (2, 40)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_expert_of_many_stays_packed(scheme, grad_mode, never_dequantizes):
    experts, x = quantize(torch.randn(3, 100, 40), scheme), torch.randn(2, 40)
    plain = experts.dequantize()
    never_dequantizes()
    for index in 0, 1, -1:
        torch.testing.assert_close(F.linear(x, experts[index]), F.linear(x, plain[index]))
        torch.testing.assert_close(x @ experts.mT[index], x @ plain.mT[index])
    torch.testing.assert_close(F.linear(x, experts.unbind()[1]), F.linear(x, plain[1]))
    batch = torch.randn(3, 2, 40)
    torch.testing.assert_close(torch.bmm(batch, experts.mT), torch.bmm(batch, plain.mT))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_tracers_transforms_and_the_profiler_see_the_product(weight):
    def layer(x):
        return F.linear(x, weight)

    example, x = torch.randn(2, 3, 40)
    expected = layer(x)
    assert torch.equal(layer(x), expected)  # the second call takes the shortcut
    assert torch.equal(make_fx(layer)(example)(x), expected)
    if hasattr(torch.jit, "trace"):  # removed from newer torch
        assert torch.equal(torch.jit.trace(layer, example)(x), expected)
    torch.testing.assert_close(torch.vmap(layer)(x), expected)
    with torch.profiler.profile() as profile:
        layer(x)
    assert "fewbits::linear" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: x @ w.T + b])
def test_function_transforms_and_forward_mode_give_the_weight(weight, product):
    x, bias, plain = torch.randn(40), torch.randn(6), weight.dequantize()
    product(x, weight, bias)  # prepares the shortcut
    for transform in torch.func.jacfwd, torch.func.jacrev:
        jacobians = transform(lambda x, b: product(x, weight, b), (0, 1))(x, bias)
        torch.testing.assert_close(jacobians, (plain, torch.eye(6)))
    with torch.no_grad(), forward_ad.dual_level():
        out = product(forward_ad.make_dual(x, torch.eye(40)[3]), weight, bias)
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, plain[:, 3])


def test_a_second_call_takes_the_shortcut(weight, monkeypatch):
    x = torch.randn(2, 40)
    F.linear(x, weight)
    monkeypatch.setattr(quantized.BoundLinear, "__call__", lambda *_: "shortcut")
    assert F.linear(x, weight) == "shortcut"


def test_a_transposed_weight_does_not_take_the_shortcut():
    weight, x = quantize(torch.randn(32, 32), "nvfp4").T, torch.randn(2, 32)
    for _ in range(2):
        torch.testing.assert_close(F.linear(x, weight), F.linear(x, weight.dequantize()))


def test_a_weight_that_requires_grad_gets_its_gradient_on_every_call(weight):
    x = torch.randn(2, 40)
    weight.requires_grad_()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(F.linear(x, weight).sum(), weight)
        torch.testing.assert_close(gradient, x.sum(0).expand(6, 40))


def test_a_pending_backward_pass_notices_a_copy(weight):
    out = F.linear(torch.randn(2, 40, requires_grad=True), weight)
    weight.copy_(quantize(torch.randn(6, 40), "nvfp4"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no grouped matmul")
def test_a_grouped_matmul_over_experts_is_fused(never_dequantizes):
    experts, x = quantize(torch.randn(3, 16, 32), "nvfp4"), torch.randn(5, 32)
    plain = experts.dequantize()
    never_dequantizes()
    out = torch._grouped_mm(x, experts.mT, torch.tensor([2, 2, 5], dtype=torch.int32))
    torch.testing.assert_close(out, torch.cat([x[:2] @ plain[0].T, x[2:] @ plain[2].T]))


def test_the_numpy_copy_refuses_writes_too(weight):
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0


def test_a_used_weight_follows_later_copies_and_moves(weight):
    x, other = torch.randn(40), quantize(torch.randn(6, 40), "nvfp4")
    before, clone = F.linear(x, weight), copy.deepcopy(weight)
    weight.packed.codes.share_memory_()
    assert torch.equal(F.linear(x, weight.copy_(other)), F.linear(x, other))
    assert torch.equal(F.linear(x, clone), before)


def test_autocast_sets_the_output_dtype(weight):
    x = torch.randn(2, 40)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert torch.equal(F.linear(x, weight), F.linear(x.bfloat16(), weight))
        assert F.linear(x, weight).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_moves_only_the_logical_dtype(weight, grad_mode, dtype):
    for cast in weight.to(dtype), weight.type(dtype), weight.to(torch.ones(1, dtype=dtype)):
        assert (cast.dtype, packed_bytes(cast)) == (dtype, packed_bytes(weight))
        assert torch.equal(cast.dequantize(), weight.dequantize().to(dtype))


def through_torch_save(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), through_torch_save]
)
def test_copies_are_equal_and_independent(weight, duplicate):
    for original in weight, weight.T, torch.nn.Parameter(weight, requires_grad=False):
        clone = duplicate(original)
        assert isinstance(clone, QuantizedTensor)
        assert isinstance(clone, torch.nn.Parameter) == isinstance(original, torch.nn.Parameter)
        assert torch.equal(clone, original)
        assert clone.packed.codes.data_ptr() != original.packed.codes.data_ptr()


def test_a_pickle_from_a_newer_release_is_refused(weight):
    rebuild, (_, *fields) = weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match="format version 3"):
        rebuild(3, *fields)


def test_repr_does_not_dequantize(weight, never_dequantizes):
    never_dequantizes()
    assert "nvfp4, shape=(6, 40)" in repr(weight)
    assert f"{weight}" == repr(weight)
