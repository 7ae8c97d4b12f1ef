"""scripts/gpu_check.py and the selection of tests, as far as they can be checked without a GPU."""

import contextlib
import importlib
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from ranks import warm_context

from fewbits.kernels._backends.cuda import compiler, fallback

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


def run(script, out, *arguments):
    """Whether the script succeeded, and the step and result of each row."""
    with pytest.raises(SystemExit) as ended:
        script.main(["--out", str(out), *arguments])
    rows = [line.split(" | ") for line in (out / "results.md").read_text().splitlines()[2:]]
    return not ended.value.code, [(row[5], row[6]) for row in rows]


@pytest.fixture
def commands(script, monkeypatch):
    """On a machine of four GPUs, every command passes at once. This lists what was run."""
    ran = []

    def run_until(deadline, command, env, **_):
        ran.append((" ".join(command), deadline - time.monotonic(), env))
        for report in re.findall(r"--junitxml=(\S+)", ran[-1][0]):
            Path(report).write_text('<testsuite><testcase name="test"/></testsuite>')
        return 0

    monkeypatch.setattr(script, "run_until", run_until)
    monkeypatch.setattr(script, "driver_version", lambda: "580")
    monkeypatch.setattr(script.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A pretended GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return ran


def test_every_step_together_writes_at_most_eight_files(script, commands, tmp_path):
    ok, rows = run(script, tmp_path, "--steps", *script.LOGS, "--gpus", "1", "all", "--jobs=8")
    assert ok
    assert {step for step, _ in rows} >= {*script.SUITES, *script.SANITIZERS, "benchmark"}
    assert len(list(tmp_path.rglob("*"))) <= 8
    visible = {
        env["CUDA_VISIBLE_DEVICES"] for line, _, env in commands if "tests-integration" in line
    }
    assert visible == {"0", "0,1,2,3"}


def test_the_first_step_checks_and_then_times_within_four_minutes(script, commands, tmp_path):
    assert script.make_parser().parse_args([]).steps[0] == "quick"
    run(script, tmp_path, "--steps", "quick")
    *checks, kernels, training, _ = commands
    assert any(line.endswith("fewbits.kernels --check") for line, _, _ in checks)
    assert kernels[0].endswith("gpu.py")
    assert "run.py --device=cuda" in training[0]
    assert max(seconds for _, seconds, _ in checks) + 90 < kernels[1] <= 240


def test_only_the_named_steps_run_in_their_order(script, commands, tmp_path):
    _, rows = run(script, tmp_path, "--steps", "meta-init", "kernels")
    assert rows == [("meta-init", "1 passed"), ("kernels", "1 passed")]


def test_the_quick_step_names_tests_that_exist(script):
    for suite, names in script.QUICK_TESTS.items():
        text = "".join(path.read_text() for path in script.SUITES[suite].rglob("test_*.py"))
        assert [name for name in names if f"def {name}" not in text] == []


def test_a_kernel_that_falls_back_is_an_error_in_every_command(
    script, commands, tmp_path, monkeypatch
):
    run(script, tmp_path)
    (setting,) = {env["PYTHONWARNINGS"] for _, _, env in commands}
    monkeypatch.setattr(fallback, "_has_warned", False)
    warnings.filterwarnings(*setting.split(":"))
    with pytest.raises(UserWarning, match="the log"):
        fallback._warn_or_raise(compiler.CompileError("the log"))


SUITE = """
import os, pytest

@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
class TestOnADevice:
    def test_first(self, device):
        pass

    def test_second(self, device):
        {}

def test_of_no_device():
    assert False
"""


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("pass", "2 passed"),
        ("assert False", "**failed**: 1 failure, 1 passed; see integration.log"),
        ("os._exit(9)", "**failed**: exit status 9; see integration.log"),
        # The test interrupts pytest as the deadline would.
        ("raise KeyboardInterrupt", "**failed**: 1 passed, exit status 2; see integration.log"),
    ],
)
def test_a_real_run_is_reported_as_it_ended(body, result, script, tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE.format(body))
    monkeypatch.setitem(script.SUITES, "integration", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(script, "DESCRIBE", ["echo"])
    ok, rows = run(script, tmp_path / "out", "--rehearse", "--steps", "integration")
    assert (ok, rows) == (body == "pass", [("integration", result)])
    report = (tmp_path / "out/report.md").read_text()
    assert f"| integration | {result} |" in report
    assert ("\n    FAILED " in report) == (body == "assert False")


def test_a_command_that_ignores_the_deadline_is_killed(script, monkeypatch):
    monkeypatch.setattr(script, "GRACE_SECONDS", 0.1)
    deaf = ["sh", "-c", "trap '' INT; exec sleep 600"]
    assert script.run_until(time.monotonic() + 0.2, deaf) is None


def test_steps_after_the_deadline_fail_and_the_report_still_names_the_machine(
    script, tmp_path, monkeypatch
):
    monkeypatch.setattr(script, "DESCRIBE_SECONDS", 600)  # for a busy machine
    ok, rows = run(script, tmp_path, "--rehearse", "--minutes=0")
    assert not ok
    assert all("out of time" in result for _, result in rows)
    assert f"\n    torch: {torch.__version__}\n" in (tmp_path / "report.md").read_text()


def list_gpu_tests(listing, path):
    sys.path.insert(0, str(ROOT / "scripts"))
    with listing.open("w") as file, contextlib.redirect_stdout(file):
        sys.exit(pytest.main(["--collect-only", "-qs", "-p", "device_tests", path]))


def test_the_tests_that_start_a_rank_on_each_gpu_are_selected(tmp_path):
    arguments = tmp_path / "a", str(ROOT / "tests-integration/fp_quant/test_quantized_sharding.py")
    process = warm_context().Process(target=list_gpu_tests, args=arguments)
    process.start()
    process.join()
    names = re.findall(r"::(\S+)", (tmp_path / "a").read_text())
    assert process.exitcode == 0
    assert "test_on_up_to_four_gpus" in names
    assert not any("cpu" in name for name in names)


def test_no_test_asks_for_a_gpu_in_a_way_that_the_selection_misses(script):
    """Such a test takes the `device` or `gpu` fixture, or has the `all_gpus` mark."""
    by_hand = r"skipif\(\s*(not )?torch\.cuda\."
    files = [path for suite in script.SUITES.values() for path in suite.glob("test_*.py")]
    assert [path.name for path in files if re.search(by_hand, path.read_text())] == []


CONFTEST = """
from oracles import OPTIONAL_LIBRARIES, pytest_make_collect_report, pytest_runtest_makereport
OPTIONAL_LIBRARIES.add("an_oracle")
"""


@pytest.mark.parametrize(
    ("module", "ci", "summary"),
    [
        ("an_oracle", "", "2 skipped"),
        ("an_oracle", "true", "1 failed, 1 error"),
        ("a_typo", "", "1 failed, 1 error"),
    ],
)
def test_a_missing_oracle_skips_its_tests_except_in_ci(module, ci, summary, tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_whole.py").write_text(f"from {module}.formats import e4m3")
    (tmp_path / "test_one.py").write_text(f"def test_one():\n    import {module}")
    variables = {"CI": ci, "PYTHONPATH": str(ROOT / "tests-support")}
    environment = os.environ | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary)
