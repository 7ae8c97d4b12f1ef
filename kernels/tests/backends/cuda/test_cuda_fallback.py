"""What happens when NVRTC refuses a kernel."""

import warnings

import pytest
import torch
from samples import assert_same_bits, weights

from fewbits import kernels
from fewbits.kernels import E4M3, Key, Scheme, backend
from fewbits.kernels._backends import cuda
from fewbits.kernels._backends.cuda import compiler, fallback
from fewbits.kernels._backends.cuda.launch import Gpu

pytestmark = pytest.mark.cuda_tools


@pytest.fixture
def builds(reroute, monkeypatch, tmp_path):
    """Every source is broken. This lists what the real NVRTC was then asked to compile."""
    asked, build = [], compiler.build
    broken = dict.fromkeys(compiler.sources(), "nonsense x;")
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "sources", lambda: broken)
    monkeypatch.setattr(compiler, "build", lambda *args: asked.append(args[0]) or build(*args))
    monkeypatch.setattr(compiler, "_failures", {})
    monkeypatch.setattr(fallback, "_has_warned", False)
    reroute(Gpu(90, 132), lambda each, *_: compiler.cubin(each.kernel.file, each.config))
    return asked


def every_op():
    x, key = weights(40, 64, dtype=torch.bfloat16), Key((1, 2))
    packed, amax = kernels.quantize_blocks(x, Scheme.parse("nvfp4"), scales="search")
    state = x.clone(), (x * 0).byte(), torch.zeros_like(x)
    options = {"step": 1, "lr": 0.1, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0, "noise": 5}
    kernels.adamw_step_(state[0], -x, *state[1:], **options)
    return [
        *(*packed[2:], amax, *state),
        kernels.decode(kernels.encode(x, E4M3), E4M3),
        kernels.dequantize_blocks(packed),
        kernels.packed_linear(x, packed),
        kernels.packed_linear(x.float(), packed),
        kernels.keyed_dropout(x, 0.5, key),
        kernels.philox4x32(x[:, :4].abs().long(), key),
        kernels.cast_fp8(x, Scheme.parse("fp8"))[0].codes,
    ]


def test_every_op_gives_the_references_bits_with_one_warning(builds):
    with backend("reference"):
        expected = every_op()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = every_op()
        attempts = len(builds)
        every_op()
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)
    (warning,) = caught
    assert "slow reference back end" in str(warning.message)
    assert 'identifier "nonsense"' in str(warning.message)
    assert len(builds) == attempts


def test_a_forced_back_end_raises_every_time(builds):
    for _ in range(2):
        # Rerouted, "cpu" names the cuda back end.
        with pytest.raises(RuntimeError, match='identifier "nonsense"'), backend("cpu"):
            kernels.encode(torch.ones(4), E4M3)
    assert builds == ["elementwise.cu"]


def test_a_launch_that_fails_is_not_hidden(builds, monkeypatch):
    def run(*_):
        raise RuntimeError("cuLaunchKernel failed")

    monkeypatch.setattr(cuda.driver, "run", run)
    with pytest.raises(RuntimeError, match="cuLaunchKernel"):
        kernels.encode(torch.ones(4), E4M3)
