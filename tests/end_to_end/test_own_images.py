"""From a messy folder to a model in use, with three commands and one real sweep."""

import base64
import json
import shutil
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from hpo import export, load_model, open_sweep
from tests.support.backbones import hf_model
from tests.support.builders import NETS
from tests.support.pictures import MESSY_CLASSES, messy_folder
from tests.support.processes import free_port, hpo
from tests.support.servers import Server, status_of

# The starter's own space, cut short, with a builder of the user's and a probe beside its ResNet.
CHANGES = (
    "budget.trials=3",
    "resources.max_concurrent=1",
    "search={sampler: grid, early_stopping: none}",
    "tracking.register=garments",
    *(
        f"parameters.{change}"
        for change in (
            "epochs=3",
            "lr=0.01",
            "weight_decay=0",
            "width=8",
            "augmentation=none",
            "freeze=1",
            "fit_head=true",
            "head=kernel",
            "refit_head=true",
            "features=pooled",
            "hflip=no",
            "optimizer=adamw",
        )
    ),
)
IN_A_FRESH_PROCESS = """
import json, pathlib, sys
import mlflow, pandas

uri, *files = sys.argv[1:]
mlflow.set_tracking_uri(uri)
served = mlflow.pyfunc.load_model("models:/garments@best")
table = served.predict(pandas.DataFrame({"image": [pathlib.Path(file).read_bytes() for file in files]}))
libraries = sorted({name.split(".")[0] for name in sys.modules})

import hpo

print(json.dumps({
    "mlflow": table.to_dict("records"),
    "sweep": [vars(prediction) for prediction in hpo.load_model("runs/photos").predict(files)],
    "inputs": served.metadata.get_input_schema().input_names(),
    "run": mlflow.MlflowClient().get_model_version_by_alias("garments", "best").run_id,
    "package": hpo.__file__,
    "libraries": libraries,
}))
"""


def served(model, files, log):
    """The predictions of `mlflow models serve`, asked for as docs/tutorial.md shows."""
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = ["mlflow", "models", "serve", "-m", str(model), "--env-manager", "local", "--port", str(port)]
    records = [{"image": base64.encodebytes(file.read_bytes()).decode()} for file in files]
    body = {"dataframe_records": records, "params": {"top": 2}}
    request = Request(f"{address}/invocations", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with Server(command, log) as server:
        server.wait_until(lambda: status_of(f"{address}/ping") == 200)
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)["predictions"]


def test_from_a_messy_folder_to_a_model_in_use(tmp_path):
    here = {"cwd": tmp_path, "env": {"HPO_OUTPUT": "runs", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}}
    messy_folder(tmp_path / "photos")
    (tmp_path / "nets.py").write_text(NETS)

    changes = (*CHANGES, f"parameters.model=[resnet, '../../nets.py:build', '{hf_model()}']")
    ran = hpo("run", "photos/", "--time", "1h", *(f"--set={change}" for change in changes), **here)
    assert ran.stderr.count("cut short.jpg") == ran.stderr.count("this sweep trains from scratch") == 1
    assert "budget: {time: 60m}" in (tmp_path / "runs/photos/sweep.yaml").read_text()
    sweep = open_sweep(tmp_path / "runs/photos")
    assert sweep.classes == sorted(MESSY_CLASSES)
    assert {t.params["model"]: t.state for t in sweep.trials} == {
        "resnet": "completed",
        "../../nets.py:build": "completed",
        hf_model(): "completed",
    }
    (probe,) = (trial for trial in sweep.trials if trial.params["model"] == hf_model())
    assert probe.history[-1]["cv_accuracy"] > 0.7
    assert sweep.best.test_accuracy > 0.7

    (tmp_path / "nets.py").unlink()
    shutil.move(tmp_path / "photos/TEST", tmp_path / "new")
    files = sorted((tmp_path / "new").glob("*/*"))
    hpo("export", "photos", "model/", **here)
    predicted = json.loads(hpo("predict", "model/", *files, "--json", **here).stdout)
    right = [row["label"] == file.parent.name for row, file in zip(predicted, files, strict=True)]
    assert sum(right) / len(right) == sweep.best.test_accuracy

    probed = load_model(export(sweep, tmp_path / "probe", trial=probe.number)).predict(files)
    assert sum(each.label == file.parent.name for each, file in zip(probed, files, strict=True)) > 0.7 * len(files)

    command = [sys.executable, "-c", IN_A_FRESH_PROCESS, sweep.tracking_uri, *files]
    fresh = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    corrupt, *replies = served(tmp_path / "model", [tmp_path / "model/README.md", *files], tmp_path / "log")
    assert corrupt["label"] is None and "is not a JPEG" in corrupt["error"] and len(replies[0]["top"]) == 2
    for rows in (fresh["mlflow"], fresh["sweep"], replies):
        assert [row["label"] for row in rows] == [row["label"] for row in predicted]
        assert [row["probability"] for row in rows] == pytest.approx([row["probability"] for row in predicted])
    assert (fresh["inputs"], fresh["run"]) == (["image"], sweep.best.mlflow_run_id)
    # The MLflow model runs on the copy of the package that it carries, and on little else.
    assert "/code/hpo/" in fresh["package"]
    assert not {"ray", "optuna", "torchvision", "typer", "ruamel", "simpleeval"} & set(fresh["libraries"])
