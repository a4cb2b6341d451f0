"""A function's sweep in the terminal, the report and MLflow, and as an export."""

import json
from pathlib import Path

import mlflow
import pytest

from hpo import export, load_model
from hpo.core.errors import InputError, NoResultError
from hpo.display.tables import print_summary
from hpo.storage.files import sha256_of
from hpo.tracking import embedded
from tests.support.functions import assert_has_tree
from tests.support.sweeps import function_sweep, run_here
from tests.support.tracking import Mirrored, send

pytestmark = pytest.mark.usefixtures("trusted_import")


def test_the_export_is_the_folder_that_the_winner_saved(tmp_path, capsys):
    sweep = run_here(function_sweep(tmp_path, "resuming", {"tree": True}, budget={"trials": 3}), tmp_path)
    print_summary(sweep)
    assert f"Score       loss {sweep.best.value:.4f}" in capsys.readouterr().out
    names = sorted(path.name for path in export(sweep, tmp_path / "out").iterdir())
    assert names == ["epoch-9", "logs", "serve.sh", "state.json", "tokenizer"]
    assert_has_tree(tmp_path / "out")
    assert sha256_of(tmp_path / "out") == sha256_of(Path(sweep.best.checkpoint))
    with pytest.raises(InputError, match="is not empty"):
        export(str(sweep.folder), tmp_path / "out")
    with pytest.raises(InputError, match="load it with your own code"):
        load_model(sweep.folder)


def test_without_a_checkpoint_no_export_is_offered(tmp_path, capsys):
    print_summary(sweep := run_here(function_sweep(tmp_path, "yielding", budget={"trials": 1}), tmp_path))
    assert "hpo export" not in capsys.readouterr().out
    with pytest.raises(NoResultError, match="saved no checkpoint"):
        export(str(sweep.folder), tmp_path / "out")


def test_mlflow_gets_any_metrics_and_just_the_best_checkpoints(tmp_path, monkeypatch):
    spec = function_sweep(tmp_path, "resuming", {"tree": True}, budget={"trials": 5}, keep_checkpoints=2)
    send(run_here(spec, tmp_path, jobs=5).folder)  # These checkpoints hold files that the later ones do not.
    sweep = run_here(spec, tmp_path)
    assert send(sweep.folder) == []
    (mirrored := Mirrored(sweep.folder)).assert_matches_ledger(["loss", "size"])
    assert mirrored.with_checkpoints() == sorted(trial.number for trial in sweep.snapshot.ranking.best_to_keep(2))
    assert mirrored.parent.data.metrics["best_loss"] == sweep.best.value
    monkeypatch.setenv("HPO_OUTPUT", str(tmp_path))
    export(f"runs:/{mirrored.parent.info.run_id}", tmp_path / "out")
    assert sha256_of(tmp_path / "out") == sha256_of(Path(sweep.best.checkpoint))
    assert_has_tree(tmp_path / "out")

    odd = function_sweep(tmp_path, "reporting_many_kinds", metric={"name": "val/loss", "mode": "min"})
    send((sweep := run_here(odd | {"name": "odd", "budget": {"trials": 1}}, tmp_path)).folder)
    expected = {"hpo.score": 0.25, "val/loss": 0.25, "val/f1 _macro_": 0.5, "epoch": 0, "score": 7}
    assert Mirrored(sweep.folder).trials[0].data.metrics == expected
    assert json.loads(json.dumps(sweep.to_json()))["classes"] == []


def test_rays_setup_mlflow_gives_each_trial_a_run_in_the_experiment_that_it_names(tmp_path):
    client = mlflow.MlflowClient(uri := embedded.prepare(tmp_path))
    theirs = client.create_experiment("theirs")
    spec = function_sweep(tmp_path, "logging_to_mlflow", {"epochs": None, "uri": uri}, budget={"trials": 3})
    try:
        sweep = run_here(spec, tmp_path)
    finally:
        mlflow.set_tracking_uri(None)
    assert client.search_runs(["0", theirs]) == []
    runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    found = sorted((run.data.metrics["loss"], run.info.status) for run in runs)
    assert found == sorted((trial.value, "FINISHED") for trial in sweep.trials)
