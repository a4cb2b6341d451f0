import json
import re

import pytest

import hpo
from hpo.config.settings import Limits
from hpo.core.errors import InputError
from hpo.display.tables import print_summary
from hpo.vision import limits
from tests.support.builders import NO_VIT
from tests.support.sweeps import Notes, run_here, small_sweep

RESNETS = {**NO_VIT, "model": "resnet", "layers": [1], "epochs": 1}


@pytest.fixture(autouse=True)
def _new_process():
    limits._measured.clear()


def measured(notes):
    return [line for line in notes.lines if line.startswith("Measured")]


def test_only_what_fits_is_trained_each_architecture_is_measured_once_and_the_export_fits(tmp_path, capsys):
    run_here(small_sweep({**RESNETS, "width": 8}, name="free", budget={"trials": 1}), tmp_path)
    settings = small_sweep({**RESNETS, "width": [64, 256]}, limits={"size": "150 kB"}, budget={"trials": 3})
    sweep = run_here(settings, tmp_path, notes=(notes := Notes()))
    assert [trial.params["width"] for trial in sweep.trials] == [64] * 3
    assert len(measured(notes)) == 1 and len({trial.latency_ms for trial in sweep.trials}) == 1
    print_summary(sweep)
    assert re.search(r"Limits +0.15MB\. .* in int8\..*\nThey cost .* the sweep 'free'", capsys.readouterr().out)

    model = hpo.export(sweep, tmp_path / "model")
    expected = sweep.snapshot.trials[0].measurements["size_mb"]
    assert (model / "model.onnx").stat().st_size / 1e6 == pytest.approx(expected, rel=0.02) and expected < 0.15
    assert json.loads((model / "model.json").read_text())["footprint"]["int8"]

    limits._measured.clear()
    continued = run_here(settings | {"budget": {"trials": 4}}, tmp_path, notes=(notes := Notes()))
    assert not measured(notes) and len({trial.latency_ms for trial in continued.trials}) == 1


def test_latency_is_an_objective_and_a_constraint_with_one_value_for_a_network(tmp_path):
    sections = {"metric": ["val_accuracy", "latency_ms"], "constraints": "latency_ms < 1000.5", "budget": {"trials": 2}}
    sweep = run_here(small_sweep({**RESNETS, "width": 4}, **sections), tmp_path)
    assert sweep.trials[0].latency_ms == sweep.trials[1].latency_ms > 0


def test_limits_that_nothing_meets_are_refused_with_the_smallest_that_can_be(tmp_path):
    with pytest.raises(InputError, match=r"limits: Even the smallest .* resnet takes [\d.]+ MB and [\d.]+ ms"):
        run_here(small_sweep({**RESNETS, "width": [4, 8, 16]}, limits={"latency": "0.0001ms"}), tmp_path)
    assert not (tmp_path / "small").exists()


@pytest.mark.parametrize(("size", "latency"), [("15MB", "20ms"), ("15 mb", "0.02 s"), ("0.015GB", "20 MS")])
def test_limits_are_read_in_any_unit_and_stored_with_theirs(size, latency):
    assert Limits(size=size, latency=latency).model_dump() == {"size": "15MB", "latency": "20ms"}


@pytest.mark.parametrize("size", [15, "15", "15ms", "-1MB", "0MB"])
def test_a_size_needs_its_unit(size):
    with pytest.raises(ValueError, match=r"such as 15MB|greater than 0"):
        Limits(size=size)
