"""The mirror's own process, against artifact stores that fail."""

import socket
from dataclasses import replace
from importlib.util import find_spec

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.rest_utils import verify_rest_response
from requests import Response

from hpo.storage.ledger import Ledger
from hpo.tracking import embedded
from hpo.tracking.client import QUIET, is_outage, remedy, summary
from hpo.tracking.process import MirrorProcess
from tests.support.processes import free_port, wait_for
from tests.support.sweeps import function_sweep, run_here, small_sweep
from tests.support.tracking import Mirrored


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return embedded.prepare(tmp_path_factory.mktemp("store"))


@pytest.mark.skipif(find_spec("boto3") is not None, reason="needs boto3 to be missing")
def test_without_the_stores_package_all_but_the_files_is_sent_and_the_package_is_named(uri, tmp_path):
    MlflowClient(uri).create_experiment("s3", "s3://bucket/runs")
    folder, warnings = run_here(small_sweep(tracking={"experiment": "s3"}), tmp_path).folder, []
    MirrorProcess("hpo.sweep.mirror", folder, uri, warnings.append).close(hurry=lambda: False)
    (mirrored := Mirrored(folder, uri)).assert_matches_ledger()
    assert mirrored.parent.info.status == "FINISHED"
    (warning,) = warnings
    assert "not all files: No module named 'boto3'" in warning
    assert warning.endswith("Run `pip install boto3`, and the next `hpo run` of this sweep sends what is missing.")


def test_a_run_that_cannot_be_sent_is_named_and_the_other_runs_and_the_files_arrive(uri, tmp_path, trusted_import):
    MlflowClient(uri).create_experiment("hpo", str(tmp_path / "artifacts"))
    ledger = Ledger(run_here(function_sweep(tmp_path, "resuming", budget={"trials": 3}), tmp_path).folder)
    ledger.write(replace(ledger.trials[0], measurements={"flops": "not a number"}))
    MirrorProcess("hpo.sweep.mirror", ledger.folder, uri, (warnings := []).append).close(hurry=lambda: False)
    mirrored = Mirrored(ledger.folder, uri)
    assert ["score" in run.data.metrics for run in mirrored.trials] == [False, True, True]
    assert mirrored.with_checkpoints() == [0, 1, 2]
    (warning,) = warnings
    assert "(for trial 0)" in warning


def test_metrics_and_states_go_on_while_an_upload_hangs(uri, tmp_path, monkeypatch):
    monkeypatch.setitem(QUIET, "MLFLOW_HTTP_REQUEST_TIMEOUT", "600")
    monkeypatch.setattr("hpo.tracking.process._HURRIED_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.settimeout(240)
        location = f"http://127.0.0.1:{store.getsockname()[1]}/api/2.0/mlflow-artifacts/artifacts"
        MlflowClient(uri).create_experiment("silent", location)
        sweep = small_sweep(tracking={"experiment": "silent"})
        folder = run_here(sweep, tmp_path, jobs=1).folder
        mirror = MirrorProcess("hpo.sweep.mirror", folder, uri, pytest.fail)
        try:
            with store.accept()[0]:  # The first upload, which is never answered.
                run_here(sweep, tmp_path)
                wait_for(lambda: [run.info.status for run in Mirrored(folder, uri).runs] == ["FINISHED"] * 5, pause=1)
                assert "test_accuracy" in Mirrored(folder, uri).parent.data.metrics
        finally:
            mirror.close(hurry=lambda: True)


def test_a_server_that_is_down_may_come_back_and_one_that_refuses_will_not():
    with pytest.raises(MlflowException) as down:
        MlflowClient(f"http://127.0.0.1:{free_port()}").get_experiment("0")
    assert is_outage(down.value)

    def answer(status):
        response = Response()
        response.status_code, response._content = status, b"<!doctype html>\n<title>No</title>"
        with pytest.raises(MlflowException) as raised:
            verify_rest_response(response, "/runs/create")
        return raised.value

    assert [status for status in (401, 403, 404, 413, 429, 502, 503) if is_outage(answer(status))] == [429, 502, 503]
    assert all("MLFLOW_TRACKING_PASSWORD" in remedy(answer(status)) for status in (401, 403))
    assert summary(answer(404), "") == "API request to endpoint /runs/create failed with error code 404 != 200"
