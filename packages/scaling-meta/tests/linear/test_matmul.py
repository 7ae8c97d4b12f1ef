"""The route to FP8 and FP4 tensor cores, as far as it can be checked without them."""

import cublas_stand_ins
import pytest
import torch
from support import in_fp4_too
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fewbits.kernels import cast_fp8
from fewbits.scaling_meta import Float8Linear, _internals, report
from fewbits.scaling_meta._linear import matmul, scaled_mm
from fewbits.scaling_meta._linear.recipes import RECIPES

FIRST_TORCH = {"mxfp8": "2.8", "block": "2.10", "nvfp4": "2.8", "mxfp4": "2.10"}


def skip_if_torch_is_too_old(recipe):
    if torch.__version__ < FIRST_TORCH.get(recipe, "2"):
        pytest.skip(f"this torch has no scaled matmul for {recipe}")


class OnAFakeGpu(TorchDispatchMode):
    """Repeats each scaled matmul on fake CUDA tensors, for torch to check its layout."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten._scaled_mm.default:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        with FakeTensorMode():
            fakes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
                if isinstance(t, torch.Tensor)
                else t
                for t in args
            ]
            out = func(*fakes, **(kwargs or {}))
        return torch.zeros(out.shape, dtype=out.dtype)


@pytest.mark.parametrize("shape", [(3, 10, 1), (130, 200, 129), (512, 512, 512)])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_torch_accepts_all_three_matmuls_for_a_gpu(recipe, shape, inputs_first, monkeypatch):
    skip_if_torch_is_too_old(recipe)
    tokens, features, outputs = shape
    layer = Float8Linear(features, outputs, recipe=recipe, dtype=torch.bfloat16)
    if inputs_first:
        layer._inputs_first, layer.weight.data = True, layer.weight.T.contiguous()
    x = torch.randn(tokens, features, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.setattr(matmul, "tensor_core_obstacle", lambda *_: None)
    gpu, multiply = OnAFakeGpu(), scaled_mm.scaled_mm
    monkeypatch.setattr(matmul, "scaled_mm", lambda *a: inside(gpu, multiply, *a))
    layer(x).sum().backward()
    assert gpu.calls == 3
    assert (x.grad.shape, layer.weight.grad.shape) == (x.shape, layer.weight.shape)


def inside(mode, function, *arguments):
    with mode:
        return function(*arguments)


def test_the_fake_gpu_refuses_what_is_not_padded(monkeypatch):
    a = cast_fp8(torch.ones(3, 10), RECIPES["current"].input)[0]
    monkeypatch.setitem(scaled_mm._MULTIPLES, (None, None), (1, 1, 1))
    with pytest.raises(RuntimeError, match="divisible by 16"), OnAFakeGpu():
        scaled_mm.scaled_mm(a, a, None, torch.bfloat16)


def test_torchs_own_scaled_matmul_passes_the_trial_and_a_wrong_layout_fails(monkeypatch):
    if torch.__version__ < "2.8":
        pytest.skip("this torch has no scaled matmul on the CPU")
    cpu = torch.device("cpu")
    assert matmul.trial_failure("current", cpu, torch.float32) is None
    monkeypatch.setattr(scaled_mm, "_laid_out", lambda _, scales, second: 1 / scales.view(()))
    assert "wrong product" in matmul.trial_failure("current", cpu, torch.float32)
    monkeypatch.setattr(scaled_mm, "_laid_out", lambda _, scales, second: scales.expand(3, 3))
    assert "refuses" in matmul.trial_failure("current", cpu, torch.float32)


@pytest.mark.parametrize("recipe", ["rowwise", "block", "mxfp8"])
@pytest.mark.parametrize("second", [False, True])
def test_the_trial_notices_scales_in_another_order(recipe, second, monkeypatch):
    def misread(a, b, bias, dtype):
        wrong = (a, b)[second]
        scales = wrong.scales.T.reshape(wrong.scales.shape)
        wrong = wrong._replace(scales=scales.roll(1, 0) if recipe == "rowwise" else scales)
        return matmul.decoded_mm(*((a, wrong) if second else (wrong, b)), bias, dtype)

    monkeypatch.setattr(matmul, "scaled_mm", misread)
    assert "wrong product" in matmul.trial_failure(recipe, torch.device("cpu"), torch.float32)


@pytest.fixture
def fp4_tensor_cores(monkeypatch):
    """Stand-ins that read codes and scales where cuBLAS's manual puts them."""
    skip_if_torch_is_too_old("mxfp4")
    cublas_stand_ins.install(monkeypatch)
    monkeypatch.setattr(_internals, "scaled_mm", cublas_stand_ins.scaled_mm)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_fp4_tensor_cores_give_the_emulated_step(name, fp4_tensor_cores, monkeypatch):
    def step():
        torch.manual_seed(0)
        layer = Float8Linear(75, 133, name == "nvfp4", recipe=name, dtype=torch.bfloat16)
        x = (torch.randn(37, 75) * torch.logspace(-1, 1, 75)).bfloat16().requires_grad_()
        (out := layer(x)).backward(torch.randn_like(out))
        return out, x.grad, layer.weight.grad

    expected = step()
    monkeypatch.setattr(matmul, "tensor_core_obstacle", lambda *_: None)
    monkeypatch.setattr(matmul, "decoded_mm", None)
    torch.testing.assert_close(step(), expected, rtol=2**-6, atol=2**-9)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_the_trial_notices_fp4_scales_that_are_not_swizzled(name, fp4_tensor_cores, monkeypatch):
    assert matmul.trial_failure(name, torch.device("cpu"), torch.bfloat16) is None
    monkeypatch.setattr(scaled_mm, "swizzled", torch.flatten)
    assert "wrong product" in matmul.trial_failure(name, torch.device("cpu"), torch.bfloat16)


def test_mxfp4_is_emulated_where_its_result_would_lose_bits(monkeypatch):
    monkeypatch.setattr(matmul, "_architecture", lambda _: 100)
    obstacle = matmul.tensor_core_obstacle.__wrapped__("mxfp4", torch.device("cuda"), torch.float32)
    assert "only in bfloat16" in obstacle


@in_fp4_too
def test_a_card_that_has_fp8_tensor_cores_uses_them(recipe, device):
    layer = Float8Linear(64, 64, recipe=recipe, device=device, dtype=torch.bfloat16)
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if recipe == "block" and major >= 9 and (major, torch.version.cuda >= "12.9") != (9, True):
        pytest.skip("torch multiplies 1x128 blocks only on sm_90, from CUDA 12.9")
    if expected := 10 * major + minor >= RECIPES[recipe].oldest_arch:
        skip_if_torch_is_too_old(recipe)
    assert (report(layer).paths[""] == f"{RECIPES[recipe].precision} tensor cores") == expected


def test_decoding_to_bf16_changes_only_the_order_of_sums(recipe, monkeypatch):
    schemes = RECIPES[recipe]
    a, b = (cast_fp8(torch.randn(40, 200), scheme)[0] for scheme in schemes[:2])
    exact = matmul.decoded_mm(a, b, None, torch.float32)
    monkeypatch.setattr(_internals, "cpu_has_bf16_matmul", lambda: True)
    narrow = matmul.decoded_mm(a, b, None, torch.bfloat16)
    torch.testing.assert_close(narrow.float(), exact, rtol=2**-8, atol=1e-4)
    assert matmul.operand_dtype(torch.device("cpu"), torch.bfloat16) == torch.bfloat16


def test_a_bias_is_fused_into_a_16_bit_scaled_matmul(monkeypatch):
    def record(a, b, *scales, bias, out_dtype):
        biases.append(bias)
        return torch.zeros(len(a), b.shape[1], dtype=out_dtype)

    monkeypatch.setattr(_internals, "scaled_mm", record)
    biases, bias = [], torch.ones(16, dtype=torch.bfloat16)
    operand = cast_fp8(torch.ones(16, 16), RECIPES["current"].input)[0]
    assert not scaled_mm.scaled_mm(operand, operand, bias, torch.bfloat16).any()
    assert biases[0] is bias
