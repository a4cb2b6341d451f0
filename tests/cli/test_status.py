import csv
import io
import json

import pytest

from hpo.cli.status import print_status
from tests.support.builders import NETS, builder_sweep
from tests.support.sweeps import run_here

NOTES = ["=1+1", "@SUM(A1)", "-2+3", 'a,"b"\n[red]c']


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    source = NETS.replace("channels, num_classes,", "channels, num_classes, note: str,")
    parameters = {"note": NOTES, "hidden": [2, 32], "lr": 0.01, "epochs": 1}
    sections = {"metric": ["val_loss", "num_parameters"], "search": {"sampler": "grid"}, "budget": {"trials": 8}}
    return run_here(builder_sweep(output, source, parameters, name="=cmd", **sections), output)


@pytest.fixture
def status(sweep, capsys):
    def shown(form, folder=sweep.name):
        print_status(folder, sweep.folder.parent, form)
        return capsys.readouterr().out

    return shown


def test_csv_holds_no_formula(status):
    rows = list(csv.DictReader(io.StringIO(status("csv"))))
    assert {row["params.note"] for row in rows} == {"'=1+1", "'@SUM(A1)", "'-2+3", NOTES[-1]}
    assert [row["name"] for row in csv.DictReader(io.StringIO(status("csv", None)))] == ["'=cmd"]


def test_every_form_shows_the_pareto_front(sweep, status):
    points = {trial.number: (trial.value, trial.num_parameters) for trial in sweep.trials}
    beaten = {n for n, p in points.items() for q in points.values() if q != p and q[0] <= p[0] and q[1] <= p[1]}
    front = sorted(points.keys() - beaten, key=points.get)
    assert len(front) == 2

    assert [trial["number"] for trial in json.loads(status("json"))["front"]] == front
    rows = csv.DictReader(io.StringIO(status("csv")))
    assert [int(row["number"]) for row in rows if row["on_front"] == "True"] == front
    table = status("table").partition("Pareto front of val_loss and num_parameters")[2]
    assert [int(line.split("completed")[0].strip(" *")) for line in table.splitlines() if "completed" in line] == front
