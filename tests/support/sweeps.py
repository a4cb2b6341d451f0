"""Small sweeps on real images, and a way to run one through the real runner without starting Ray or MLflow."""

import itertools
import json
import sqlite3
import tempfile
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from ruamel.yaml import YAML

from hpo.core.task import WorkerResources
from hpo.datasets.cache import cache_folder
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.results.sweep import Sweep
from hpo.storage.checksum import BLANK_CHECKSUM, with_checksum
from hpo.storage.files import read_header
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.storage.transfer import CheckpointActor, CheckpointClient
from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.runner import run_sweep
from hpo.vision.finding import found_model
from hpo.vision.shots.before_split import shot_cache

GARMENTS = {"trouser": 1, "sandal": 5, "bag": 8}


@cache
def garments(label, count):
    """28 px grey pictures of one Fashion-MNIST class."""
    with files("hpo.datasets.sample").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["train_images"][arrays["train_labels"] == label][:count, ..., 0]


@cache
def small_folder():
    """120 pictures in three class folders. An epoch on them takes milliseconds."""
    root = cache_folder() / "garments"
    for name, label in GARMENTS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(garments(label, 40)):
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    # They have no other shots. With that in the cache, a run in another process needs no weights to find it out.
    shot_cache(load(Source(path=root)).pixels_digest, 120).write(0, np.arange(120).tobytes())
    return root


def small_sweep(parameters=None, **sections):
    """A sweep file as a dict. A parameter given as None is left out."""
    usual = {"model": "vit", "epochs": 3, "batch_size": 16, "dim": 16, "depth": 1, "heads": 2, "patch_size": 7}
    merged = {**usual, "lr": {"min": 1e-4, "max": 1e-2, "log": True}, **(parameters or {})}
    return {
        "name": "small",
        "data": {"path": str(small_folder())},
        "budget": {"trials": 4},
        "parameters": {name: value for name, value in merged.items() if value is not None},
        **sections,
    }


def write_sweep(path, sweep):
    YAML().dump(sweep, path)
    return path


class Notes(ProgressReporter):
    """Keeps what a run says."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, message):
        self.lines.append(message)

    def __contains__(self, text):
        return any(text in line for line in self.lines)


class Killed(BaseException):
    """Stands for the end of the driver's process."""


class InProcessEngine:
    """An engine with one worker, which is this process. With `jobs`, it is killed after that many."""

    def __init__(self, jobs=None):
        self._jobs = jobs

    def reserve(self, resources, document):
        pass

    def run(self, dispatcher, task, checkpoints, folder):
        actor = CheckpointActor(checkpoints)

        def submit(*arguments):
            (future := Future()).set_result(actor.call(*arguments))
            return future

        dispatcher.workers_found("in this process", cpus=1, gpus=0)
        with tempfile.TemporaryDirectory() as scratch:
            runner = task.runner_factory(None)(WorkerResources(cpus=1, gpus=0, scratch=Path(scratch)))
            for done in itertools.count():
                if done == self._jobs:
                    raise Killed
                if (job := dispatcher.next_job(1)) is None:
                    return
                result = runner.run(job, CheckpointClient(submit, job), partial(dispatcher.should_continue, job))
                dispatcher.poll(actor.take_heartbeats())
                dispatcher.job_ended(job, result)


def run_here(sweep, output, *, notes=None, jobs=None):
    """The real runner, search, training and storage. With `jobs`, the run is killed after that many."""
    try:
        return run_sweep(sweep, output, engine=InProcessEngine(jobs), reporter=notes or Notes(), mirrored=False)
    except Killed:
        # A killed driver cannot record that it was interrupted.
        ledger = Ledger(output / read_sweep(sweep, ())[1].name)
        ledger.write(sweep=replace(ledger.sweep, state=SweepState.RUNNING))
        return Sweep(ledger.folder)


def as_format_3(folder):
    """Rewrites a sweep on the user's images as hpo 0.3 would have stored it, if its file had left `data.resize` out."""
    file = folder / "split.safetensors"
    arrays = {name: each for name, each in safetensors.numpy.load_file(file).items() if name not in ("shots", "labels")}
    header = {"hpo.images": read_header(file)["hpo.images"], **BLANK_CHECKSUM}
    file.write_bytes(with_checksum(safetensors.numpy.save(arrays, header)))
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        record = json.loads(database.execute("SELECT record FROM sweep").fetchone()[0])
        record["settings"]["data"]["resize"] = None
        del record["data_defaults"]["resize"]
        for name in ("group_pattern", "shots_unchecked", "fills_patches"):
            del record["task"]["details"][name]
        database.execute("UPDATE sweep SET record = ?", (json.dumps(record),))
        database.execute("PRAGMA user_version = 3")


def as_format_2(folder, *, began_in_0_1):
    """Rewrites a sweep on the user's images as hpo 0.2 would have stored it."""
    (folder / "split.safetensors").unlink()
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        record = json.loads(database.execute("SELECT record FROM sweep").fetchone()[0])
        del record["data_defaults"], record["task"]["warnings"], record["settings"]["data"]["duplicates"]
        record["settings"]["data"]["levels"] = None
        record["task"]["details"]["reads_images_as_in_0_1"] = began_in_0_1
        database.execute("UPDATE sweep SET record = ?", (json.dumps(record),))
        database.execute("PRAGMA user_version = 2")


def witnessed_sweep(home, parameters=None, **sections):
    """A sweep of `nets.faulty`, whose workers write their evidence into `home`."""
    own = {"model": "tests.support.nets:faulty", "evidence": str(home / "evidence.jsonl")}
    return small_sweep(dict.fromkeys(("dim", "depth", "heads", "patch_size")) | own | (parameters or {}), **sections)


def curves(sweep):
    """All that a seed decides."""
    names = ("train_loss", "val_loss", "val_accuracy")
    return [(t.params["lr"], t.state, [[result[name] for name in names] for result in t.history]) for t in sweep.trials]


def function_sweep(home, name, parameters=None, **sections):
    """A sweep of a function in `functions.py`, which keeps its journal in `home`. None leaves a parameter out."""
    usual = {"journal": str(home / "journal.jsonl"), "epochs": 9, "lr": {"min": 1e-4, "max": 1, "log": True}}
    return {
        "name": "own",
        "train": f"{Path(__file__).with_name('functions.py')}:{name}",
        "metric": {"name": "loss", "mode": "min"},
        "budget": {"trials": 12},
        "parameters": {name: value for name, value in (usual | (parameters or {})).items() if value is not None},
        **sections,
    }


def journal(home):
    """The epochs that each trial of a `function_sweep` has begun, in order."""
    begun = {}
    for trial, epoch in map(json.loads, (home / "journal.jsonl").read_text().splitlines()):
        begun.setdefault(trial, []).append(epoch)
    return begun


def find_model(place, trial=None):
    """The model of an export, or of a sweep that is not running, whose files stay where they are."""
    with found_model(place, trial) as model:
        return model


def script_sweep(name, **sections):
    """A sweep of something in `objectives.py`. The fixture `noted` reads what that notes."""
    train = f"{Path(__file__).with_name('objectives.py')}:{name}"
    return {
        "name": "own",
        "train": train,
        "metric": {"name": "loss", "mode": "min"},
        "budget": {"trials": 12},
        **sections,
    }
