"""The demo, and every Python block in the READMEs and docs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import saved

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "packages" / "fp-quant" / "examples" / "demo.py"
PAGES = [ROOT / "README.md", ROOT / "kernels" / "README.md", *ROOT.glob("packages/*/README.md")]
PAGES += [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text()]
TEXT = "Zürich lies on a lake.\n\nIt is the largest city in Switzerland.\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    """Gives the output, and each row's name, size, perplexity and KL divergence."""

    def run(*options):
        (tmp_path / "text").write_text(TEXT * 4, "utf-8")
        monkeypatch.setattr(sys, "argv", ["demo", "--text", str(tmp_path / "text"), *options])
        runpy.run_path(str(DEMO), run_name="__main__")
        output = capsys.readouterr().out
        rows = re.findall(r"^([\w+]+) +(\d+) MB +[\d.]+ +([\d.]+) +([\d.]+)$", output, re.M)
        return output, [(name, size, perplexity, float(kl)) for name, size, kl, perplexity in rows]

    return run


def test_the_demo_shows_calibrated_weights(demo, tmp_path):
    saved("llama", tmp_path / "tiny", initializer_range=0.2, max_position_embeddings=512)
    _, rows = demo("--model", str(tmp_path / "tiny"), "--windows=2")
    assert [row[0] for row in rows] == ["bf16", "nvfp4", "nvfp4+GPTQ", "nvfp4+GPTQ+int8"]
    assert 0 == rows[0][3] < rows[2][3] < rows[1][3]


def test_the_demo_reports_each_model(demo):
    output, rows = demo("--windows=0")  # calibrating this model would take a minute
    assert [row[:2] for row in rows] == [("bf16", "269"), ("nvfp4", "116"), ("nvfp4+int8", "116")]
    assert 1 < float(rows[1][2]) < 1.3 * float(rows[0][2])
    assert output.count("?\nGravity") == 3
    assert float(rows[2][2]) == pytest.approx(float(rows[1][2]), rel=0.02)
    assert "native call" not in output
