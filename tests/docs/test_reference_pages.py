"""The pages that list every key and parameter agree with the code."""

import re
import runpy
from pathlib import Path
from typing import get_args

import pytest
from ruamel.yaml import YAML

from hpo.config.datasets import SAMPLE
from hpo.config.settings import Section, Settings
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter

DOCS = Path(__file__).parents[2] / "docs"
SWEEP_FILE = (DOCS / "sweep-file.md").read_text(encoding="utf-8")


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kind = next(iter(get_args(field.annotation)), field.annotation)
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from keys_of(kind, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name)


def test_the_page_of_parameters_is_current():
    script = runpy.run_path(str(DOCS / "make_parameters.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run: python docs/make_parameters.py"


def test_the_kuberay_example_gives_the_token_where_init_containers_and_the_autoscaler_get_it():
    """KubeRay's `wait-gcs-ready` copies a worker's `env` but not its `envFrom`, and the autoscaler copies neither."""
    spec = YAML(typ="safe", pure=True).load(DOCS.parent / "examples/cluster/kuberay.yaml")["spec"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    for container in [spec["autoscalerOptions"], *(group["template"]["spec"]["containers"][0] for group in groups)]:
        assert "RAY_AUTH_TOKEN" in [variable["name"] for variable in container["env"]]
    assert f"ray=={spec['rayVersion']}\n" in (DOCS.parent / "docker/versions.txt").read_text()


def test_the_page_on_the_sweep_file_lists_exactly_its_keys():
    tables = SWEEP_FILE.split("\n## Keys\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", tables, re.MULTILINE))
    assert sorted(re.findall(r"`(.*?)`", first_cells)) == sorted(keys_of(Settings))


@pytest.mark.parametrize(
    "example", re.findall(r"```yaml\n(.*?)```", SWEEP_FILE, re.DOTALL), ids=lambda text: text.split(":")[0]
)
def test_its_examples_are_valid(example):
    written = YAML(typ="safe", pure=True).load(example)
    plan = make_plan(*read_sweep({"data": {"dataset": SAMPLE}, "parameters": {}, **written}, ()), ProgressReporter())
    assert {parameter.name for parameter in plan.space.parameters} == set(written.get("parameters", ()))
    assert [constraint.text for constraint in plan.space.constraints] == written.get("constraints", [])
