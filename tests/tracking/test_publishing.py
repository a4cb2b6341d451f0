from pathlib import Path

import mlflow
import pytest

from tests.support.builders import NETS, builder_sweep
from tests.support.sweeps import run_here, small_sweep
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


def test_the_alias_follows_the_winner_also_back_to_an_earlier_one(publish):
    found = []
    for lr in ([1e-6], [1e-6, 1e-2], [1e-6, 1e-2], [1e-6]):
        publish(small_sweep({"lr": lr}, search={"early_stopping": "none"}, tracking={"register": "garments"}))
        client = mlflow.MlflowClient()
        best = client.get_model_version_by_alias("garments", "best")
        found.append((int(best.version), float(client.get_run(best.run_id).data.params["lr"])))
    assert found == [(1, 1e-6), (2, 1e-2), (2, 1e-2), (1, 1e-6)]
    assert len(client.search_model_versions("name = 'garments'")) == 2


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
    assert required == {"mlflow", "torch", "einops", "safetensors", "pillow", "pillow-heif", "numpy", "pandas", "scipy"}
