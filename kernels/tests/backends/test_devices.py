"""Tensors that really live on a device, and how launches fit in with torch's streams and graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import (
    DTYPES,
    NAMED,
    assert_same_bits,
    assert_same_packed,
    assert_within_bound,
    weights,
)
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fewbits.kernels import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M7,
    E5M2,
    E8M0,
    BoundLinear,
    Key,
    PackedMatrix,
    Scheme,
    adamw_step_,
    backend,
    cast_fp4,
    cast_fp8,
    decode,
    dequantize_blocks,
    encode,
    grouped_linear,
    keyed_dropout,
    keyed_normal_,
    keyed_uniform_,
    packed_linear,
    philox4x32,
    quantize_blocks,
    round_activations,
)
from fewbits.kernels._backends import cpu, cuda
from fewbits.kernels._check.decoder import RandomParts, empty_caches
from fewbits.kernels._decoder import Batch, Cache, Decoder
from fewbits.kernels._decoder.validation import tensors_in

ADAM = {"step": 1, "lr": 0.1, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0, "noise": 5}
KEY = Key((1, 2))


def on_cpu(packed):
    return PackedMatrix(*(p.cpu() if isinstance(p, torch.Tensor) else p for p in packed))


def every_op(x):
    results = [decode(encode(x, E2M1), E2M1), encode(x, E4M3, rounding="stochastic", key=KEY)]
    results += keyed_dropout(x, 0.5, KEY), philox4x32(x[:, :4].abs().long(), KEY)
    results += [fill(torch.empty_like(x), KEY) for fill in (keyed_normal_, keyed_uniform_)]
    results += round_activations(x, "int8"), cast_fp8(x, Scheme.parse("fp8"))[0].codes
    results.append(cast_fp4(x, NAMED[0], transposed=True, hadamard=True, key=KEY).codes)
    results.append(param := x.clone())
    adamw_step_(param, x, (x * 0).byte(), torch.zeros_like(param), **ADAM)
    for name in "nvfp4", "fp8-tensor":
        packed, amax = quantize_blocks(x, Scheme.parse(name), scales="search")
        results += amax, dequantize_blocks(packed), packed_linear(x, packed, transposed=True)
        for rows in x[:1], x[:1].float(), x[:64], x.repeat(16, 1), x.float():
            results.append(packed_linear(rows, packed))
        for rows in 3, 512:
            results.append(packed_linear(x[:rows], packed, activations=name.split("-")[0]))
        if packed.global_scale is not None:  # each is shared by two experts
            packed = packed._replace(global_scale=packed.global_scale.repeat(2))
        experts = (x[:, :2] > 0).long() + 3 * (x[:, 2:4] > 0)
        for rows in 3, 512:
            leaf = x[:rows].clone().requires_grad_()
            out = grouped_linear(leaf, packed, experts[:rows], num_experts=4)
            results += out.detach(), *torch.autograd.grad(out, leaf, out.detach())
    return results


def square(device, seed=0):
    return weights(512, 512, dtype=torch.bfloat16, seed=seed).to(device)


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*(tensor.cpu() for tensor in pair))


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_a_layer_sized_weight_matches_the_reference_on_the_cpu(device, scheme):
    # A GPU needs this many rows before it takes its large tiles.
    rows = 4500 if device.type == "cuda" else 300
    weight = weights(rows, 544, dtype=torch.bfloat16)
    with backend("reference"):
        expected, _ = quantize_blocks(weight, scheme, scales="search")
        exact = dequantize_blocks(expected)
    packed, _ = quantize_blocks(weight.to(device), scheme, scales="search")
    assert_same_packed(on_cpu(packed), expected)
    assert_same_bits(dequantize_blocks(packed).cpu(), exact)
    for tokens in 1, 16, 30, 190, 700:
        for dtype in torch.bfloat16, torch.float16:
            x = weights(tokens, 544, dtype=dtype)
            assert_within_bound(packed_linear(x.to(device), packed).cpu(), x, exact)


@pytest.mark.parametrize("fmt", [E2M1, E2M3, E3M2, E4M3, E5M2, E4M7, E8M0], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_16_bit_input_and_its_neighbours_match_the_reference(device, fmt, dtype):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    x = bits.view(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16)
    if dtype == torch.float32:  # every midpoint of these formats is among fp16's numbers
        x = torch.cat([x.float().nextafter(x.float() * factor) for factor in (0, 1, 2)])
    x = x[~x.isnan()]
    with backend("reference"):
        codes = encode(x, fmt)
        values = decode(codes, fmt, dtype=dtype)
    assert_same_bits(encode(x.to(device), fmt).cpu(), codes)
    assert_same_bits(decode(codes.to(device), fmt, dtype=dtype).cpu(), values)


@pytest.mark.parametrize(("cols", "tile"), [(288, 200), (301, 60)])
def test_every_kernel_in_one_short_run(device, cols, tile):
    """compute-sanitizer runs this one."""
    weight = weights(4500 if device.type == "cuda" else 500, cols, dtype=torch.bfloat16)
    there = weight.to(device)
    codes = encode(there, E4M3)
    assert torch.equal(
        decode(codes, E4M3).cpu(), weight.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    )
    key = Key((1, 2))
    for draw in (
        lambda x: keyed_dropout(keyed_normal_(x.clone(), key), 0.5, key),
        lambda x: philox4x32(keyed_uniform_(x.clone(), key, 0.0, 99.0)[:, :4].long(), key),
    ):
        assert_same_bits(draw(there[:50]).cpu(), draw(weight[:50]))
    for scheme in map(Scheme.parse, ("mxfp8", "fp8", "fp8-tensor", "fp8-block")):
        casts = (cast_fp8(x[:300], scheme, transposed=True)[:2] for x in (there, weight))
        for actual, expected in zip(*casts, strict=True):
            assert_same_packed(on_cpu(actual), expected)
    rotation = {"transposed": True, "hadamard": True, "key": key}
    for scheme, options in (Scheme.parse("nvfp4"), rotation), (Scheme(E2M1, (32, 32), E8M0), {}):
        actual, expected = (cast_fp4(x[:70], scheme, **options) for x in (there, weight))
        assert_same_packed(on_cpu(actual), expected)
    params = there.clone(), weight.clone()
    for param in params:
        adamw_step_(param, -param, (param * 0).byte(), torch.zeros_like(param), **ADAM)
    assert_same_bits(params[0].cpu(), params[1])
    for name in "nvfp4", "fp8-block", "e2m3:1x7:fp32", "e4m3-nan:2048xall:fp32":
        packed, _ = quantize_blocks(there, Scheme.parse(name), scales="search")
        exact = dequantize_blocks(packed).cpu()
        assert (exact - weight).abs().max() <= weight.abs().max() / 4
        for x in weight[:1], weight[:19], weight[:tile], weight[:500], weight[:3].float():
            assert_within_bound(packed_linear(x.to(device), packed).cpu(), x, exact)
        for x, name in (weight[:3], "nvfp4"), (weight[:60], "fp8-block"):
            experts = torch.ones(len(x), dtype=torch.int64, device=device)
            out = grouped_linear(x.to(device), packed, experts, num_experts=2, activations=name)
            second = exact[len(exact) // 2 :]
            assert_within_bound(out.cpu(), round_activations(x, name), second, dtype=x.dtype)
        back = grouped_linear(out, packed, experts, num_experts=2, transposed=True)
        assert_within_bound(back.cpu(), out.cpu(), second.T)


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_the_reference_gives_the_same_bits_on_a_gpu(gpu, scheme):
    x = weights(130, 200)
    with backend("reference"):
        here, there = (quantize_blocks(t, scheme, scales="search")[0] for t in (x, x.to(gpu)))
    assert_same_packed(on_cpu(there), here)


@pytest.mark.parametrize("shape", [(0, 32), (32, 0)])
def test_empty_tensors(device, shape):
    x = torch.ones(shape, device=device)
    packed, _ = quantize_blocks(x, NAMED[0])
    assert dequantize_blocks(packed).shape == decode(encode(x, E2M1), E2M1).shape == shape
    assert torch.equal(packed_linear(x, packed), x @ x.T)


def test_fake_cuda_tensors_get_results_on_their_device():
    with FakeTensorMode():
        x = torch.empty(64, 64, dtype=torch.bfloat16, device="cuda")
        packed, amax = quantize_blocks(x, NAMED[0])
        results = amax, dequantize_blocks(packed), packed_linear(x, packed), encode(x, E2M1)
    assert {result.device.type for result in results} == {"cuda"}


def test_no_op_synchronises(gpu, monkeypatch):
    x = square(gpu)
    expected = every_op(x)
    for name in "_passed", "_awaited":  # so that the trials run again
        monkeypatch.setattr(cuda.scaled, name, {})
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = every_op(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_same(results, expected)


class WithoutWaiting(TorchDispatchMode):
    """Bans the operators for which a host must wait, also inside our own."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fewbits":
            with self:
                key = torch.DispatchKey.CompositeExplicitAutograd
                return op._op_dk(key, *args, **kwargs or {})
        waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            op.tags
        )
        if op is torch.ops.aten.index.Tensor:
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        if waits or op is torch.ops.aten.lift_fresh.default:  # torch.tensor copies from the host
            pytest.fail(f"{op} would wait")
        return op(*args, **kwargs or {})


@pytest.mark.skipif(not hasattr(torch.nn.functional, "scaled_mm"), reason="needs torch 2.10")
def test_no_op_reads_a_value_on_the_host(reroute, monkeypatch):
    reroute(cuda.launch.Gpu(120, 170), lambda *_: None)
    monkeypatch.setattr(cuda.launch, "words_of", lambda _: (1, 2))  # a key stays on the host
    for name in "_passed", "_awaited":
        monkeypatch.setattr(cuda.scaled, name, {})
    for name in "tolist", "numpy", "cpu":  # which reach no operator on a CPU
        monkeypatch.setattr(torch.Tensor, name, lambda _, n=name: pytest.fail(f"{n} would wait"))
    x = square("cpu")[:128, :128]
    with WithoutWaiting():
        every_op(x)
        assert len(cuda.scaled._awaited) == 2  # so trials are included
        with backend("reference"), pytest.raises(pytest.fail.Exception, match="would wait"):
            every_op(x)


def test_launches_wait_their_turn_on_the_current_stream(gpu):
    x, later = square(gpu), square(gpu, seed=1)
    expected = every_op(later)
    torch.cuda.synchronize(gpu)
    with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream(gpu)):
        torch.cuda._sleep(500_000_000)
        results = every_op(x.copy_(later))
    torch.cuda.synchronize(gpu)
    assert_all_same(results, expected)


def test_a_captured_graph_replays_on_new_values(gpu):
    x, later, graph = square(gpu), square(gpu, seed=1), torch.cuda.CUDAGraph()
    expected = every_op(later)
    with torch.cuda.device(gpu):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(gpu)):
            results = every_op(x)
        x.copy_(later)
        graph.replay()
    assert_all_same(results, expected)


COLD_CAPTURE = """
import sys, torch
from fewbits.kernels import *
torch.cuda.set_device(sys.argv[1])
x, graph = torch.ones(32, 32, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = packed_linear(x[:2], quantize_blocks(x, Scheme.parse("mxfp4"))[0])
graph.replay()
print(out.unique().tolist())
"""


def test_a_graph_can_capture_the_very_first_use(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", COLD_CAPTURE, str(gpu)]) == b"[32.0]\n"


@pytest.mark.parametrize("scheme", NAMED, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_input_gradient_is_within_the_bound(device, scheme, dtype):
    packed, _ = quantize_blocks(weights(70, 96).to(device), scheme)
    x, grad = weights(5, 96, dtype=dtype).to(device).requires_grad_(), weights(5, 70, dtype=dtype)
    packed_linear(x, packed).backward(grad.to(device))
    assert_within_bound(x.grad.cpu(), grad, dequantize_blocks(packed).T.cpu())


def test_a_backward_pass_on_another_thread_keeps_the_forced_back_end(device, monkeypatch):
    x = weights(2, 32).to(device).requires_grad_()
    with backend("reference"):
        packed, _ = quantize_blocks(x, NAMED[0])
        loss, expected = packed_linear(x, packed).sum(), dequantize_blocks(packed).sum(0)
    for other in cpu, cuda:
        monkeypatch.setattr(other, "dequantize", None)
    with ThreadPoolExecutor() as pool:
        pool.submit(loss.backward).result()
    torch.testing.assert_close(x.grad[0], expected)


def test_the_bound_linear_gives_the_same_bits(gpu):
    x = square(gpu)
    packed, _ = quantize_blocks(x, NAMED[0])
    assert_all_same([BoundLinear(packed)(x[:3], x[0])], [packed_linear(x[:3], packed, x[0])])
    assert BoundLinear(packed)(x.cpu()) is None


def test_a_new_thread_and_another_current_device_change_nothing(gpu):
    x = square(gpu)
    expected = every_op(x)
    with ThreadPoolExecutor() as pool:
        assert_all_same(pool.submit(every_op, x).result(), expected)
    other = (gpu.index + 1) % torch.cuda.device_count()
    with torch.cuda.device(other):
        assert_all_same(every_op(x), expected)
        assert torch.cuda.current_device() == other


def test_an_operand_on_another_device_is_named(device):
    x = weights(2, 32).to(device)
    packed, _ = quantize_blocks(x, NAMED[0])
    expected, away = packed_linear(x, packed), x.to("meta" if x.is_cpu else "cpu")
    for call in (
        lambda: packed_linear(away, packed),
        lambda: packed_linear(x, packed, away[:, 0]),
        lambda: packed_linear(x, packed, activations="fp8", input_scale=away[0, 0]),
        lambda: grouped_linear(x, packed, away[:, 0].long(), num_experts=2),
    ):
        with pytest.raises(ValueError, match=f"on {device}.* on {away.device}"):
            call()
    assert BoundLinear(packed)(away) is BoundLinear(packed)(x, away[:, 0]) is None
    assert_all_same([packed_linear(x, packed)], [expected])


def test_after_running_out_of_memory_a_weight_still_works(gpu):
    x = square(gpu)
    packed, _ = quantize_blocks(x.repeat(128, 1), NAMED[0])
    expected = packed_linear(x, packed).cpu()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved(gpu) + 4 * expected.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(gpu)[1], gpu)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [packed_linear(x, packed) for _ in range(1000)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
    assert_all_same([packed_linear(x, packed)], [expected])


def test_tokens_follow_the_references_logits_as_a_graph_or_natively(device):
    def logits(ops):
        decoder, there = Decoder(ops, torch.float32), next(tensors_in(tuple(ops))).device
        caches = [
            Cache(*(t.nan_to_num().to(there) for t in c[:2])) for c in empty_caches(decoder, 2, 30)
        ]
        caches, frequencies = decoder.bind(caches), torch.logspace(0, -3, 32, device=there)
        steps = torch.arange(50, device=there).view(25, 2, 1)
        batches = (Batch(each, each, None, past, 1, frequencies) for past, each in enumerate(steps))
        return torch.cat([decoder.run(batch, caches).cpu() for batch in batches])

    ops = RandomParts(torch.float32, ["nvfp4"], None).model(64, 96, 64, 2, 3)
    with backend("reference"):
        expected = logits(ops)
    actual = logits(tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), ops))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "call",
    [
        "encode(x * torch.nan, E2M1)",
        "decode((x * 16).to(torch.uint8), E2M1)",
        "grouped_linear(x.diag(), quantize_blocks(x[None], Scheme.parse('fp8'))[0], "
        "2 * x.long(), num_experts=1)",
    ],
)
def test_a_value_out_of_range_is_a_device_side_assertion(gpu, call):
    script = f"import torch; from fewbits.kernels import *; x = torch.ones(3, device='{gpu}'); "
    done = subprocess.run([sys.executable, "-c", f"{script}{call}.cpu()"], capture_output=True)
    assert b"device-side assert" in done.stderr
