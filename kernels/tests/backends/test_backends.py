import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import NAMED, assert_same_bits, assert_same_packed, weights

from fewbits.kernels import backend, packed_linear, quantize_blocks
from fewbits.kernels._backends import cpu, reference
from fewbits.kernels._backends.cpu.extension import Isa, choose_isa
from fewbits.kernels._backends.dispatch import backend_for


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


def test_a_forced_back_end_nests_and_belongs_to_its_thread(library):
    x = torch.ones(1)
    with backend("reference"), ThreadPoolExecutor() as pool:
        with backend("cpu"):
            assert backend_for(x) is cpu
        assert backend_for(x) is reference
        assert pool.submit(backend_for, x).result() is cpu
    assert backend_for(x) is cpu


def test_a_forced_back_end_that_cannot_run_raises(library):
    with pytest.raises(RuntimeError, match=r"sees no GPU|a tensor on cpu"), backend("cuda"):
        backend_for(torch.ones(1))
    with pytest.raises(ValueError, match="not 'gpu'"), backend("gpu"):
        pass
    with pytest.raises(RuntimeError, match="cannot run a tensor on meta"), backend("cpu"):
        backend_for(torch.ones(1, device="meta"))


def test_the_cap_never_picks_what_the_processor_lacks():
    laptop = Isa.SCALAR, Isa.AVX2
    chosen = [choose_isa(laptop, cap) for cap in ("", "avx512", "AVX2", "neon", "scalar")]
    assert chosen == [Isa.AVX2, Isa.AVX2, Isa.AVX2, Isa.SCALAR, Isa.SCALAR]


def test_the_report_says_what_runs_and_why(library):
    report = python("-m", "fewbits.kernels", FEWBITS_CPU_ISA="scalar").stdout
    assert "scalar (capped by FEWBITS_CPU_ISA=scalar)" in report
    refused = python("-m", "fewbits.kernels", FEWBITS_CPU_ISA="sse")
    assert refused.returncode == 1
    assert "must be one of scalar, neon, avx2, avx512, not 'sse'" in refused.stderr


WITHOUT_EXTENSION = """
import sys, warnings
sys.modules["fewbits.kernels._native"] = None
warnings.simplefilter("always")
import torch
from fewbits.kernels import E4M3, backend, decode, encode
print(decode(encode(torch.ones(1), E4M3), E4M3).item())
with backend("cpu"):
    pass
"""


def test_without_the_extension_the_reference_runs_and_says_so_once():
    done = python("-c", WITHOUT_EXTENSION)
    assert done.stdout == "1.0\n"
    assert done.stderr.count("UserWarning: fewbits is using its slow reference back end") == 1
    assert "RuntimeError: backend: 'cpu' is not available" in done.stderr


FORKED = """
import os, signal, torch
from fewbits.kernels import *
torch.set_num_threads(2)
x = torch.randn(1024, 1024)
def work():
    packed, _ = quantize_blocks(x, Scheme.parse("mxfp4"))
    results = dequantize_blocks(packed), packed_linear(x[:4], packed), decode(encode(x, E2M1), E2M1)
    return [result.numpy().tobytes() for result in results]
expected = work()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if work() == expected else 1)
print(os.wait()[1])
"""


def test_kernels_run_in_a_child_forked_after_threads_started(library):
    assert python("-c", FORKED).stdout == "0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime is known only on Linux")
def test_kernels_share_the_thread_pool_of_torch(library):
    assert library.threaded


def test_bits_do_not_depend_on_the_number_of_threads_or_callers(library):
    weight, x, before = weights(600, 1100), weights(5, 1100), torch.get_num_threads()

    def work(threads):
        torch.set_num_threads(threads)
        packed, _ = quantize_blocks(weight, NAMED[6], scales="search")
        return packed, packed_linear(x, packed), packed_linear(x[0], packed)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(work, [1, 2, 5])
    torch.set_num_threads(before)
    for other in others:
        assert_same_packed(other[0], first[0])
        assert_same_bits(other[1], first[1])
        assert_same_bits(other[2], first[2])
