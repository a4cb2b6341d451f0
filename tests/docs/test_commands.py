"""The manual's commands are ones that the program has, and its ONNX snippet works."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main
from scipy.special import softmax

import hpo
from hpo.cli.commands import app
from tests.support.sweeps import run_here, small_folder, small_sweep

ROOT = Path(__file__).parents[2]


def commands_in(page):
    blocks = "".join(re.findall(r"```.*?```", page.read_text(encoding="utf-8"), re.DOTALL))
    return re.findall(r"^(?:\$ )?hpo ([a-z].*?)(?: +[#>].*)?$", blocks, re.MULTILINE)


@pytest.mark.parametrize(
    "line", sorted({line for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for line in commands_in(page)})
)
def test_a_command_takes_the_arguments_that_the_manual_gives_it(line):
    name, *arguments = shlex.split(line)
    with typer.main.get_command(app).commands[name].make_context(name, arguments) as context:
        assert context.args == []


@pytest.mark.parametrize("channels", [1, 3])
def test_the_onnx_snippet_gives_the_models_own_answer(channels, tmp_path, monkeypatch):
    data = {"path": str(small_folder()), "channels": channels}
    sweep = run_here(small_sweep({"epochs": 1}, data=data, budget={"trials": 1}), tmp_path)
    model = hpo.load_model(hpo.export(sweep, tmp_path / "model", format="onnx"))
    shutil.copy(small_folder() / "bag/0.png", tmp_path / "new.jpg")
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"```python\n(import numpy.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    exec(snippet, names := {})
    probabilities = softmax(names["logits"][0])
    assert probabilities == pytest.approx(model.probabilities("new.jpg").flatten().numpy(), abs=1e-4)
