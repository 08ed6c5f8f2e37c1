"""The command that runs everything on a GPU: what it collects, and the table that it writes."""

import shutil
import subprocess
import sys

import pytest
import run as command


def test_it_writes_each_benchmarks_figures_into_the_manual(tmp_path):
    page, good, broken = (tmp_path / name for name in ("page.md", "good.py", "broken.py"))
    page.write_text(before := command.PAGE.read_text())
    broken.write_text("raise SystemExit(1)")
    good.write_text(
        "import sys; sys.path.append('benchmarks'); import harness\n"
        "harness.report('quick', 0.5, at_most=1, note='2 ms')\n"
        "harness.report('slow', 3, at_most=1)\n"
        "harness.finish()"
    )
    failed, figures = command.run_benchmarks([[good], [broken]])
    command.write_figures(page, figures, "a CPU")
    written = command.FIGURES.search(page.read_text())[0]
    assert failed == ["good.py", "broken.py"]
    assert "| quick | 0.5 | 1 | 2 ms |\n| slow | **3** | 1 |" in written
    assert "on a CPU" in written and "`broken` failed" in written
    assert command.FIGURES.sub("", page.read_text()) == command.FIGURES.sub("", before)


@pytest.mark.parametrize(("marks", "outcome"), [("gpu", "1 skipped"), ("not gpu", "1 error")])
def test_only_the_gpu_tests_can_do_without_mlx(marks, outcome, tmp_path):
    shutil.copy(command.ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text("import sys; sys.modules['mlx'] = None; import mlx.core")
    run = [sys.executable, "-m", "pytest", "-q", "-m", marks]
    assert outcome in subprocess.run(run, cwd=tmp_path, capture_output=True, text=True).stdout
