import collections

import bochs
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fewbits.kernels import __main__ as command
from fewbits.kernels import backend
from fewbits.kernels._backends import cpu, cuda
from fewbits.kernels._backends.cpu import extension
from fewbits.kernels._backends.cuda import launch
from fewbits.kernels._check import compare
from fewbits.kernels._check.cases import CHECKS
from fewbits.kernels._check.compare import Target, faults_of

CPU = torch.device("cpu")
every_op = pytest.mark.parametrize("op", CHECKS)


def run_cases(op, every_combination):
    for options in CHECKS[op].options(every_combination):
        with backend("reference"):
            case = CHECKS[op].prepare(**options)
        yield lambda case=case: compare._results(case, CPU)


def run_command(monkeypatch, *ops):
    monkeypatch.setattr("sys.argv", ["kernels", "--check"])
    monkeypatch.setattr(compare, "CHECKS", {op: CHECKS[op] for op in ops})
    return command.main()


def differing_on_bochs(actual, expected, differing=compare._differing):
    """Bochs 2.7 converts to fp16 with ties away from zero, where processors take the even code."""
    if actual.dtype != torch.float16:
        return differing(actual, expected)
    rounded_away = actual.view(torch.int16) == expected.view(torch.int16) | 1
    return differing(actual, expected) & ~rounded_away


@pytest.mark.native
@pytest.mark.bochs
@every_op
def test_every_option_gives_the_references_result(path, request, monkeypatch, op):
    build = request.node.callspec.params["path"][0]
    if build in bochs.BUILDS:
        monkeypatch.setattr(compare, "_differing", differing_on_bochs)
    # A combination can go wrong by itself where the optimiser has made it code of its own.
    optimised = build in ("installed", "gcc", "clang", "qemu", *bochs.BUILDS)
    assert not faults_of(op, [Target(CPU)], every_combination=optimised)


def test_the_options_on_a_gpu_give_the_references_result(gpu):
    faults = {op: faults_of(op, [Target(gpu)], every_combination=False) for op in CHECKS}
    assert not any(faults.values()), faults


def test_every_registered_op_has_a_check():
    names = torch._C._dispatch_get_all_op_names()
    assert {name.partition("::")[2] for name in names if name.startswith("fewbits::")} == {*CHECKS}


@every_op
def test_even_the_short_check_varies_every_argument_of_its_op(op):
    seen, operator = collections.defaultdict(set), getattr(torch.ops.fewbits, op).default

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            for index, argument in enumerate(operator._schema.arguments * (function is operator)):
                value = args[index] if index < len(args) else argument.default_value
                seen[argument.name].add("tensor" if torch.is_tensor(value) else str(value))
            return function(*args, **kwargs or {})

    for run in run_cases(op, every_combination=False):
        with Recorder():
            run()
    for argument in operator._schema.arguments:
        assert len(seen[argument.name]) >= (1 if str(argument.type) == "Tensor" else 2), argument


def test_the_short_check_reaches_every_cuda_kernel_in_few_compilations(reroute):
    launched = set()
    h100 = launch.Gpu(90, 132)
    reroute(h100, lambda job, *_: launched.add((job.kernel, job.config)))
    for op in CHECKS:
        for run in run_cases(op, every_combination=False):
            run()
    declared = {value for value in vars(launch).values() if isinstance(value, launch.Kernel)}
    assert {kernel for kernel, _ in launched} == declared
    assert len({(kernel.file, config) for kernel, config in launched}) <= 110


# The back end's function, and how to find in its arguments each tensor that it must fill.
OUTPUTS = {
    "encode": ("encode", lambda x, fmt, out, *_: [out]),
    "decode": ("decode", lambda codes, fmt, out, _: [out]),
    "quantize": ("quantize", lambda x, search, out, largest, _: [*out[2:], largest]),
    "dequantize": ("dequantize", lambda packed, out: [out]),
    "linear": ("linear", lambda x, packed, bias, out: [out]),
    "grouped_linear": ("grouped_linear", lambda x, packed, bias, out, *_: [out]),
    "round_activations": ("round_input", lambda x, rounding, out: [out]),
    "philox": ("philox", lambda counter, key, out: [out]),
    "dropout": ("random", lambda x, draw, out: [out]),
    "fill_uniform": ("random", lambda x, draw, out: [out]),
    "fill_normal": ("random", lambda x, draw, out: [out]),
    "maxima": ("maxima", lambda x, lines, largest: [largest if lines is None else lines]),
    "hadamard_maxima": ("hadamard_maxima", lambda x, out: [out[0], out[1]]),
    "cast_fp4": ("cast_fp4", lambda x, job, out: out[2:]),
    "cast_fp8": ("cast", lambda x, job, largest: [*(job.transposed or job.straight)[2:4], largest]),
    "adamw_step": ("adamw", lambda each, _: [each.params[-1], each.codes[-1], each.squares[-1]]),
}


@every_op
def test_one_wrong_bit_on_one_instruction_set_is_named(op, library, monkeypatch, capsys):
    name, outputs = OUTPUTS[op]
    sound, faulty_isa, index, count = getattr(cpu, name), library.supported[-1], 0, 1

    def faulty(*arguments):
        nonlocal count
        sound(*arguments)
        count = len(outputs(*arguments))
        if library.isa == faulty_isa and (out := outputs(*arguments)[index]) is not None:
            last = out.view(-1)[-1:].view(torch.uint8)
            last[-1 if op.endswith("linear") else 0] ^= 1  # a sum's lowest bit is within its bound

    monkeypatch.setattr(cpu, name, faulty)
    monkeypatch.setitem(CHECKS, op, CHECKS[op]._replace(always=()))
    monkeypatch.setattr(
        compare, "faults_of", lambda *a, **_: faults_of(*a, every_combination=False)
    )
    while index < count:
        message = run_command(monkeypatch, op)
        assert message.startswith(f"check: {op} on {faulty_isa.name.lower()} failed")
        assert f"  {op}: FAILED" in capsys.readouterr().out
        index += 1


def test_a_weight_decay_that_is_lost_is_found(library, monkeypatch):
    sound = cpu.adamw
    monkeypatch.setattr(cpu, "adamw", lambda tensors, step: sound(tensors, step._replace(l2=0.0)))
    (fault,) = faults_of("adamw_step", [Target(CPU)], every_combination=False).values()
    assert "weight_decay=0.1, decoupled=False" in fault


def test_an_error_is_a_failure_and_the_other_ops_still_run(library, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "philox", lambda *_: 1 / 0)
    assert "philox on scalar" in run_command(monkeypatch, "philox", "maxima")
    output = capsys.readouterr().out
    assert "scalar: ZeroDivisionError" in output
    assert "maxima: ok" in output


def test_sound_kernels_pass_on_every_instruction_set(library, monkeypatch):
    sound, used, before = cpu.philox, set(), library.isa
    monkeypatch.setattr(cpu, "philox", lambda *a: (used.add(library.isa), sound(*a)))
    assert run_command(monkeypatch, "philox") is None
    assert (used, library.isa) == (set(library.supported), before)


def test_with_nothing_to_compare_it_does_not_pass(monkeypatch):
    monkeypatch.setattr(extension, "load", lambda: "it was not built")
    monkeypatch.setattr(cuda.driver, "obstacle", lambda _: "there is no driver")
    assert "nothing to compare" in compare.check()
