"""The command, and the code in the docs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpukde
from gpukde.cli import main as cli
from tests.conftest import REAL_GPUS

ROOT = Path(__file__).parents[1]


def test_info():
    output = subprocess.check_output([sys.executable, "-m", "gpukde", "info"], text=True)
    assert f"gpukde {gpukde.__version__}" in output
    assert re.search(r"^cpu +works", output, re.MULTILINE)
    assert "numba-cuda" in output


@pytest.mark.parametrize("backend", ["cpu", *REAL_GPUS])
def test_demo(backend, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "demo.png"
    assert cli.main(["demo", "-n", "200", "--backend", backend, "-o", str(picture)]) == 0
    assert ", within 1e-05" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_failure_is_one_line(capsys):
    assert cli.main(["demo", "-n", "1"]) == 1
    assert capsys.readouterr().err == "gpukde: the demo needs at least 10 points, not 1.\n"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {}
    for library in re.findall(r"^import (torch|jax)$", text, re.MULTILINE):
        pytest.importorskip(library)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command in re.findall(
        r"^gpukde ([^#\n]+)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    ):
        assert cli.main(command.split()) == 0
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*gpukde.__all__, *gpukde._ON_USE, *(f"plot.{name}" for name in gpukde.plot.__all__)]
    assert [name for name in names if f"`{name}" not in text] == []


def test_a_message_keeps_the_name_of_a_file(tmp_path, capsys):
    assert cli.main(["evaluate", str(tmp_path / "size=3 as bw.csv")]) == 1
    assert "size=3 as bw.csv" in capsys.readouterr().err
