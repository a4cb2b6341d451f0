"""A real MLflow 2.22 server, alone and behind a stand-in for Databricks that has the rules of MLflow's source."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote_plus

import mlflow
import pandas
import pytest
import requests
from mlflow import MlflowClient

from hpo.core.errors import InputError
from hpo.tracking.publishing import _CHECKPOINT_TAG, _REGISTERED_TAG
from hpo.vision.finding import model_at
from tests.support.processes import free_port
from tests.support.servers import Server, mlflow_2, status_of
from tests.support.sweeps import run_here, small_folder, small_sweep
from tests.support.tracking import Mirrored, send


@pytest.fixture(scope="module")
def server(tmp_path_factory, pytestconfig):
    home, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [mlflow_2(pytestconfig.cache), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    path = {"PATH": str(command[0].parent)}  # It starts the first gunicorn that it finds.
    with Server([*command, f"--backend-store-uri=sqlite:///{home}/mlflow.db"], home / "log", path) as process:
        process.wait_until(lambda: status_of(f"http://127.0.0.1:{port}/health") == 200)
        yield f"http://127.0.0.1:{port}"


def test_mlflow_2_gets_the_runs_and_a_registered_model_that_loads(server, tmp_path, monkeypatch):
    assert requests.get(f"{server}/version").text.startswith("2.22.")
    sweep = run_here(small_sweep(budget={"trials": 2}, tracking={"register": "garments"}), tmp_path)
    assert send(sweep.folder, server) == []
    (mirrored := Mirrored(sweep.folder, server)).assert_matches_ledger()
    winner = mirrored.trials[sweep.best.number]
    assert mirrored.parent.data.tags["best_model"] == f"runs:/{winner.info.run_id}/model"
    (listed,) = json.loads(winner.data.tags["mlflow.log-model.history"])
    assert (listed["artifact_path"], list(listed["flavors"])) == ("model", ["python_function"])

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Loading the model adds its code.
    for place in (mirrored.parent.data.tags["best_model"], f"runs:/{winner.info.run_id}"):
        with model_at(place) as model:
            assert model.weights.read_bytes() == Path(sweep.best.checkpoint).read_bytes()
    image = pandas.DataFrame({"image": [(small_folder() / "bag/0.png").read_bytes()]})
    assert mlflow.pyfunc.load_model("models:/garments@best").predict(image)["label"][0] in sweep.classes

    def sources_after_another_pass():
        assert send(sweep.folder, server) == []
        versions = sorted(mirrored.client.search_model_versions("name = 'garments'"), key=lambda each: each.version)
        return [each.source.rpartition("/")[2] for each in versions]

    mirrored.client.delete_tag(mirrored.parent.info.run_id, _REGISTERED_TAG)  # As if killed before noting it.
    assert sources_after_another_pass() == ["model"]
    mirrored.client.set_tag(winner.info.run_id, _CHECKPOINT_TAG, "earlier")  # As if the winner had trained further.
    assert sources_after_another_pass() == ["model", "model-2"]
    assert mirrored.client.get_model_version_by_alias("garments", "best").version == "2"


@pytest.fixture
def workspace(server, monkeypatch):
    class Workspace(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked = unquote_plus(self.path)
            if asked.endswith("/scim/v2/Me"):
                status, content = 200, b'{"userName": "ann@example.com"}'
            elif ("experiment_name=" in asked and "name=/" not in asked) or "filter=run_id" in asked:
                status, content = 400, b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "Not on Databricks."}'
            else:
                passed = requests.request(self.command, server + self.path, data=body, headers=dict(self.headers))
                status, content = passed.status_code, passed.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PATCH = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Workspace) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "token")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        yield
        proxy.shutdown()


@pytest.mark.usefixtures("workspace")
def test_on_databricks_the_experiment_is_in_the_users_folder_and_versions_are_found_by_name(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")  # Unity Catalog's endpoints are beyond this stand-in.
    client, experiment = MlflowClient(server), "/Users/ann@example.com/hpo"
    experiment_id = client.create_experiment(experiment, str(tmp_path / "artifacts"))
    tracking = {"uri": "databricks", "register": "main.default.garments"}
    sweep = run_here(small_sweep(budget={"trials": 2}, tracking=tracking), tmp_path)
    assert send(sweep.folder, "databricks") == []
    assert [run.info.status for run in client.search_runs([experiment_id])] == ["FINISHED"] * 3
    assert len(client.search_model_versions("name = 'main.default.garments'")) == 1


@pytest.mark.parametrize(
    ("tracking", "message"),
    [({"uri": "databricks", "register": "garments"}, "CATALOG.SCHEMA.MODEL"), ({"uri": "databricks-uc"}, "PROFILE")],
)
def test_what_databricks_would_refuse_is_refused_before_training(tracking, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_here(small_sweep(tracking=tracking), tmp_path)
    assert not list(tmp_path.iterdir())
