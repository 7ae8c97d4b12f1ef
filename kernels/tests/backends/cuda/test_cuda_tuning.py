"""benchmarks/tune.py on a pretended GPU, whose kernels take times that the test knows."""

import importlib
from pathlib import Path

import torch

from fewbits.kernels._backends.cuda import cublas, scaled, tuning
from fewbits.kernels._backends.cuda.launch import Gpu


def test_measured_thresholds_reach_the_table_and_the_launcher(reroute, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    tune, spent = importlib.import_module("tune"), []

    def run(launch, device, *arguments):
        name, tokens = launch.kernel.name, arguments[9:10]
        if name in ("linear_few", "linear_many"):
            fixed, each = (10, 2) if name == "linear_few" else (30, 1)
            fixed += launch.config.token_tiles == 32
            spent.append(fixed + each * tokens[0] + abs(launch.config.steps_ahead - 1))

    def time(bench, call, copies):
        spent.clear()
        call(copies[0])
        return sum(spent)

    reroute(Gpu(90, 1), run)
    monkeypatch.setattr(tune.Bench, "time", time)
    monkeypatch.setattr(cublas, "_HAS_FP32_OUTPUT", True)
    monkeypatch.setattr(cublas, "linear", lambda *_: spent.append(450))
    monkeypatch.setattr(scaled, "linear", lambda *_: spent.append(170))
    monkeypatch.setattr(scaled, "_trial", lambda *_: torch.tensor(True))
    for name in "_passed", "_awaited":
        monkeypatch.setattr(scaled, name, {})
    (table := tmp_path / "tuning.json").write_text(tuning.TABLE.read_text())
    for module in tune, tuning:
        monkeypatch.setattr(module, "TABLE", table)
    tune.record("Pretended", tune.tune(tune.timer_on(torch.device("cpu"), 256)))
    assert tuning.tuning_for("Pretended") == (16, 384, 128, 128, 1)
    assert tuning.tuning_for("Another") == tuning.Tuning()
