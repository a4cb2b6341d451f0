import math

import pytest
from ruamel.yaml import YAML

from hpo.core.errors import InputError
from hpo.workflows.init import starter_file
from tests.support.sweeps import run_here

WHOLE = """\
program: train.py
name: vit/first try
project: garments
entity: somebody
method: grid
metric: {name: val/acc, goal: maximize, target: 95}
command: ["${env}", "${interpreter}", "${program}", --quiet, "${args_no_hyphens}"]
parameters:
  batch-size: {values: [32, 64]}
  optimizer:
    parameters:
      momentum: {value: 0.5}
"""
PROGRAM = """\
import sys
assert sys.argv[1] == "--quiet"
print("val/acc:", sum(float(word.partition("=")[2]) for word in sys.argv[2:]))
"""


@pytest.fixture
def convert(tmp_path):
    def converted(text, warn=lambda message: None):
        (tmp_path / "wandb.yaml").write_text(text)
        return starter_file(tmp_path / "wandb.yaml", warn, print)

    return converted


def test_a_converted_file_runs_its_own_program(convert, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "sweep.yaml").write_text(text := convert(WHOLE, (warnings := []).append))
    sweep = run_here(tmp_path / "sweep.yaml", tmp_path / "runs")
    assert (sweep.name, sweep.snapshot.record.settings.tracking.experiment) == ("vit-first try", "garments")
    assert [trial.value for trial in sweep.trials] == [32.5, 64.5]
    assert "print a line such as `val/acc=0.5`" in warnings[0]
    assert "entity: somebody is left out" in text


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("min: 2, max: 6", {"min": 2, "max": 6, "type": "int"}),
        ("min: 0, max: 1, distribution: uniform", {"min": 0.0, "max": 1.0}),
        ("distribution: log_uniform_values, min: 1e-4, max: 0.1", {"min": 1e-4, "max": 0.1, "log": True}),
        (f"distribution: log_uniform, min: {math.log(1e-4)}, max: 0", {"min": 1e-4, "max": 1.0, "log": True}),
        (f"distribution: inv_log_uniform, min: 0, max: {math.log(10)}", {"min": 0.1, "max": 1.0, "log": True}),
        (
            "distribution: q_log_uniform_values, min: 3, max: 250, q: 8",
            {"min": 8, "max": 248, "type": "int", "q": 8, "log": True},
        ),
        ("Distribution: Normal, mu: 1, sigma: 0.25", {"min": 0.5, "max": 1.5}),
        ("values: [[1, 2], [3]]", {"values": [[1, 2], [3]]}),
        ("value: [1, 2]", {"value": [1, 2]}),
    ],
)
def test_a_distribution_keeps_its_values(convert, entry, expected):
    text = convert(f"program: t.py\nmethod: bayes\nmetric: {{name: loss}}\nparameters: {{x: {{{entry}}}}}")
    assert YAML(typ="safe").load(text)["parameters"] == {"x": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE.replace("program: train.py\n", ""), "does not name its program"),
        (WHOLE.replace("metric:", "metrik:"), "hpo ranks trials by a metric"),
        (WHOLE.replace("grid", "bayesian"), "Did you mean 'bayes'"),
        (WHOLE.replace("values: [32, 64]", "min: 3"), r"wandb.yaml:9: parameters.batch-size: `max` is missing"),
        ("defaults: [a]\nhydra: {}", "no W&B sweep file"),
        ("data: {path: x}", "for hpo already"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused_with_the_cause(convert, text, message):
    with pytest.raises(InputError, match=message):
        convert(text)


def test_a_script_is_pointed_to_run(tmp_path):
    with pytest.raises(InputError, match=r"hpo run \S*train.py"):
        starter_file(tmp_path / "train.py", print, print)
