"""Ray Tune functions as users write them. Each appends what it does to the file `config["journal"]`."""

import ctypes
import json
import math
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml
from ray import tune


def loss(config, epoch):
    return (math.log10(config["lr"]) + 2) ** 2 + 1 / epoch


def note(config, epoch):
    journal = Path(config["journal"])
    with journal.open("a") as file:
        file.write(json.dumps([int(tune.get_context().get_trial_id().rpartition("_")[2]), epoch]) + "\n")
    switch = journal.with_name("kill")
    if switch.exists() and epoch == int(switch.read_text()):
        switch.unlink()
        raise GeneratorExit  # Like a kill of the sweep, nothing catches this.
    time.sleep(config.get("epoch_seconds", 0))


def report_with_checkpoint(config, epoch, **metrics):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"epoch-{epoch}").mkdir()
        Path(folder, f"epoch-{epoch}", "model.pkl").write_bytes(b"\x80\x04no pickle can be read from this")
        if config.get("tree"):
            add_tree(Path(folder))
        Path(folder, "state.json").write_text(json.dumps({"epoch": epoch, "lr": config["lr"]}))
        tune.report({"loss": loss(config, epoch), **metrics}, checkpoint=tune.Checkpoint.from_directory(folder))


def add_tree(folder):
    """Adds an empty folder, a script, a link to a folder elsewhere, and a link that leads in a circle."""
    (folder / "logs/empty").mkdir(parents=True)
    (folder / "serve.sh").touch(0o755)
    Path("vocabulary").mkdir(exist_ok=True)
    Path("vocabulary/words.txt").write_text("cat dog")
    (folder / "tokenizer").symlink_to(Path("vocabulary").absolute())
    (folder / "latest").symlink_to(".")


def assert_has_tree(folder):
    assert (folder / "tokenizer/words.txt").read_text() == "cat dog"
    assert not (folder / "tokenizer").is_symlink()
    assert (folder / "logs/empty").is_dir()
    assert [path.name for path in folder.rglob("*") if path.is_file() and os.access(path, os.X_OK)] == ["serve.sh"]


def reporting_from_threads(config):
    def report(thread):
        for step in range(20):
            report_with_checkpoint(config, 1, index=20 * thread + step)

    tune.get_checkpoint()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(report, range(4)))


def logging_to_mlflow(config):
    from ray.air.integrations.mlflow import setup_mlflow

    mlflow = setup_mlflow(config, config["uri"], experiment_name="mine", create_experiment_if_not_exists=True)
    mlflow.log_metric("loss", loss(config, 1))
    return {"loss": loss(config, 1)}


def crashing_or_leaking(config):
    if config["lr"] <= 2:
        ctypes.string_at(0)
    vars(sys).setdefault("leaked", []).append(np.ones(300_000_000, np.uint8))  # As a library would.
    return {"loss": 1.0, "pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


def resuming(config):
    """Saves every `every` epochs."""
    epoch = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = json.loads(Path(folder, "state.json").read_text())
            if config.get("tree"):
                assert_has_tree(Path(folder))
        assert state["lr"] == config["lr"]
        epoch = state["epoch"]
    while (epoch := epoch + 1) <= (config.get("returns_after") or config["epochs"]):
        note(config, epoch)
        metrics = {"size": config["lr"] ** 0.5, "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "nice": os.nice(0)}
        metrics["spins"] = os.environ.get("GOMP_SPINCOUNT")
        if epoch % config.get("every", 1):
            tune.report({"loss": loss(config, epoch), **metrics})
        else:
            report_with_checkpoint(config, epoch, **metrics)


def without_checkpoints(config):
    try:
        for epoch in range(1, config.get("epochs", 3) + 1):
            note(config, epoch)
            tune.report({"loss": loss(config, epoch)})
    finally:
        note(config, 0)


def saving_but_not_resuming(config):
    for epoch in range(1, config["epochs"] + 1):
        note(config, epoch)
        report_with_checkpoint(config, epoch)


def saving_after_its_loop(config):
    for epoch in range(1, config["epochs"] + 1):
        tune.report({"loss": loss(config, epoch)})
    report_with_checkpoint(config, config["epochs"])


def reporting_each_batch(config):
    yaml.safe_dump(config)
    for batch in range(1, 10 * config["epochs"] + 1):
        note(config, batch)
        tune.report({"loss": loss(config, batch)})


def writing_a_file(config):
    Path("model.txt").write_text(str(config["lr"]))
    return {"loss": loss(config, 1)}


def returning_an_exit_code(config):
    curve = []
    for epoch in (1, 2, 3):
        curve.append(epoch)
        tune.report({"loss": loss(config, epoch), "curve": curve})
    return 0


def returning_a_dict(config):
    return {"loss": loss(config, 1), "noise": random.random(), "config": config}


def yielding(config):
    for epoch in (1, 2, 3):
        yield {"loss": loss(config, epoch)}


def reporting_many_kinds(config):
    tune.report(
        {
            "val": {"loss": np.float32(0.25), "f1 (macro)": np.array([0.5])},
            "epoch": 0,
            "score": 7,
            "note": "<b>fine</b>",
            "grad_norm": math.nan,
            "model": object(),
        }
    )
    return object()


def misbehaving(config):
    fault = config["fault"]
    if fault == "silent":
        return
    if fault == "exits":
        raise SystemExit("bad config")
    if fault == "relative":
        Path("pyproject.toml").read_text()
    if fault == "offline":
        raise ConnectionError(f"No answer from https://ann:{fault}@host/api")
    if fault == "huge":
        tune.report({"loss": 10**400})
    reports = {"missing": {"los": 1.0}, "text": {"loss": "0.5"}, "list": {"loss": [1, 2]}, "nan": {"loss": math.nan}}
    try:
        tune.report(reports.get(fault, {"loss": 1.0}))
    except Exception:
        note(config, -1)


def yielding_nothing_at_times(config):
    yield from (None, {"loss": 2}, {}, {"loss": 1}, None)


def closing_its_output(config):
    print("printed")
    sys.stdout.close()
    sys.stderr = None
    for epoch in range(1, 10):
        tune.report({"loss": loss(config, epoch), "gpus": os.environ["CUDA_VISIBLE_DEVICES"]})


def using_its_storage(config):
    storage = tune.get_context().get_storage()
    Path(storage.trial_fs_path, "note").write_text("7")
    return float(Path(storage.trial_working_directory, "note").read_text())


def failing_at_length(config):
    raise ValueError("start " + "x" * 2_000_000 + " end")
