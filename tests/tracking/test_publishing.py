import re
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest

from hpo.storage.folder import embedded_uri
from hpo.storage.ledger import Ledger
from hpo.workflows.refit import refit
from tests.support.builders import NETS, builder_sweep
from tests.support.sweeps import InProcessEngine, Notes, run_here, small_sweep
from tests.support.tracking import send


@pytest.fixture(scope="module")
def publish(tmp_path_factory):
    """Runs or continues a sweep, and mirrors it to a store that these tests share."""
    output = tmp_path_factory.mktemp("runs")

    def run_and_mirror(sweep):
        finished = run_here(sweep, output)
        send(finished.folder)
        mlflow.set_tracking_uri(finished.tracking_uri)
        return finished

    yield run_and_mirror
    mlflow.set_tracking_uri(None)


def test_the_alias_moves_only_to_a_better_score_on_the_same_data_and_metric(tmp_path, monkeypatch):
    def saved(model, data, folder):  # Saving a model takes seconds, and other tests cover it.
        return data

    monkeypatch.setattr("hpo.tracking.publishing._save", saved)

    def register(name, lr, fingerprint=None, **sections):
        """Returns the version that has the alias afterwards, and the warnings."""
        sections |= {"name": name, "search": {"early_stopping": "none"}, "tracking": {"register": "garments"}}
        sweep = run_here(small_sweep({"lr": lr}, **sections), tmp_path)
        if fingerprint:
            ledger = Ledger(sweep.folder)
            ledger.write(sweep=replace(ledger.sweep, task=replace(ledger.sweep.task, fingerprint=fingerprint)))
        warnings = send(sweep.folder)
        holder = mlflow.MlflowClient(sweep.tracking_uri).get_model_version_by_alias("garments", "best")
        return f"{holder.version}: {' '.join(warnings)}"

    assert register("first", [1e-6]) == "1: "
    assert re.match("1: .*garments/2.*other images, labels or splits", register("other", [1e-2], fingerprint="0123"))
    assert re.match("1: .*chosen by val_accuracy, and this one by val_f1", register("f1", [1e-2], metric="val_f1"))
    assert re.match("1: .*garments/4.*is no better", register("second", [1e-6]))
    assert register("second", [1e-6, 1e-2]) == "5: "
    assert register("second", [1e-6, 1e-2]) == "5: "
    # A narrower space makes the earlier, worse trial the winner again. It has its version already.
    assert re.match("5: .*garments/4.*is no better", register("second", [1e-6]))

    client = mlflow.MlflowClient(embedded_uri(tmp_path))
    client.set_registered_model_alias("garments", "best", client.create_model_version("garments", "elsewhere").version)
    assert re.match("6: .*finds no sweep of that version", register("third", [1e-2]))

    refit(str(tmp_path / "third"), tmp_path / "final", engine=InProcessEngine(), reporter=Notes(), mirrored=False)
    (warning,) = send(next(tmp_path.glob("third-refit-*")))
    assert "registered as models:/garments/8" in warning
    assert client.get_model_version_by_alias("garments", "best").version == 6


def test_the_model_has_a_name_its_scores_and_parameters_and_the_sweeps_run_links_to_it(publish):
    sweep = publish(small_sweep({"lr": 0.01, "epochs": 1}, name="v1.2"))
    (parent,) = mlflow.search_runs(search_all_experiments=True, filter_string="run_name = 'v1.2'", output_format="list")
    model = mlflow.get_logged_model(parent.data.tags["best_model"].removeprefix("models:/"))
    assert (model.name, model.params["lr"]) == ("v1_2-000", "0.01")
    scores = {"best_val_accuracy": sweep.best.value, "test_accuracy": sweep.best.test_accuracy}
    assert {metric.key: metric.value for metric in model.metrics} == scores
    assert [output.model_id for output in mlflow.get_run(parent.info.run_id).outputs.model_outputs] == [model.model_id]


def test_the_model_requires_what_its_builder_imports(publish, tmp_path):
    source = f"import json\nfrom scipy.special import erf\nimport hpo.models\n{NETS}"
    publish(builder_sweep(tmp_path, source, {"lr": 0.01, "epochs": 1}, name="own", tracking={"register": "own"}))
    lines = Path(mlflow.pyfunc.get_model_dependencies("models:/own@best")).read_text().split()
    required = {line.partition("==")[0] for line in lines}
    assert required == {
        "mlflow",
        "torch",
        "einops",
        "safetensors",
        "pillow",
        "pillow-heif",
        "tifffile",
        "imagecodecs",
        "numpy",
        "pandas",
        "scipy",
    }
