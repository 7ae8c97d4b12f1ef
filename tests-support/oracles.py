"""pytest hooks that skip whatever imports a test-only library that is not installed.

A test just imports the library: at the top of its file, or inside the test if the file's other
tests can do without it. With CI set, the import fails as usual.
"""

import importlib.util
import os
import re

import pytest

OPTIONAL_LIBRARIES = {
    *("gfloat", "ml_dtypes", "torchao", "gguf", "compressed_tensors", "bitsandbytes"),
    *("transformers", "accelerate", "peft", "diffusers", "lightning", "sentence_transformers"),
    *("matplotlib", "nox", "griffe", "openai", "uvicorn", "lm_eval"),
}


def skip_if_a_library_is_missing(report, path):
    if not report.failed or os.environ.get("CI"):
        return
    found = re.search(r"ModuleNotFoundError: No module named '(\w+)'", str(report.longrepr))
    if found and found[1] in OPTIONAL_LIBRARIES and not importlib.util.find_spec(found[1]):
        report.outcome = "skipped"
        report.longrepr = str(path), 0, f"{found[1]} is not installed"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    skip_if_a_library_is_missing(report, collector.path)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skip_if_a_library_is_missing(report, item.path)
    return report
