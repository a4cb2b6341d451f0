"""Small sweeps on real images, and a way to run one in this process, without Ray or MLflow."""

import time
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from ruamel.yaml import YAML

from hpo.data.cache import cache_folder
from hpo.data.feed import Feed
from hpo.results.sweep import Sweep
from hpo.store.checkpoints import Checkpoints
from hpo.store.folder import hold
from hpo.store.ledger import Ledger
from hpo.sweep.coordinator import Coordinator
from hpo.sweep.observer import Observer
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.run import keep_builders
from hpo.training.jobs import run_job

GARMENTS = {"trouser": 1, "sandal": 5, "bag": 8}


@cache
def garments(label, count):
    """28 px grey pictures of one Fashion-MNIST class."""
    with files("hpo.data.sample").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["train_images"][arrays["train_labels"] == label][:count, ..., 0]


@cache
def small_folder():
    """120 pictures in three class folders. An epoch on them takes milliseconds."""
    root = cache_folder() / "garments"
    for name, label in GARMENTS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(garments(label, 40)):
            Image.fromarray(pixels).save(root / name / f"{index}.png")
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


class Notes(Observer):
    """Keeps what a run says."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, message):
        self.lines.append(message)

    def __contains__(self, text):
        return any(text in line for line in self.lines)


class FolderShelf:
    """Writes one job's checkpoints straight into the sweep folder."""

    def __init__(self, folder, job):
        self.checkpoints, self.trial = Checkpoints(folder), job.trial

    def state(self, epoch):
        return self.checkpoints.path(self.trial, "state", epoch).read_bytes()

    def weights(self, epoch):
        return self.checkpoints.path(self.trial, "weights", epoch).read_bytes()

    def begin_saving(self, checkpoint):
        self.checkpoints.save(self.trial, checkpoint)

    def finish_saving(self):
        pass


def run_here(sweep, output, *, notes=None, jobs=None):
    """Real search, training and storage with one worker. With `jobs`, stops after that many, as if killed."""
    notes, began = notes or Notes(), time.monotonic()
    plan = make_plan(*read_sweep(sweep, ()), notes, output)
    plan.workshop.fetch_pretrained(plan.space)
    folder, feed = output / plan.settings.name, Feed(plan.images, torch.device("cpu"))
    with hold(folder):
        coordinator = Coordinator(
            Ledger(folder),
            plan.record(),
            plan.settings,
            plan.space,
            card=plan.workshop.card,
            observer=notes,
            stopwatch=lambda: time.monotonic() - began,
        )
        keep_builders(plan, folder)
        done, has_work = 0, coordinator.has_work()
        while has_work and done != jobs and (job := coordinator.next_job(1)):
            coordinator.job_ended(job, run_job(job, feed, plan.workshop.assets, FolderShelf(folder, job)))
            done += 1
        if done != jobs:
            coordinator.finish()
    return Sweep(folder)


def witnessed_sweep(home, parameters=None, **sections):
    """A sweep of `nets.faulty`, whose workers write their evidence into `home`."""
    own = {"model": "tests.support.nets:faulty", "evidence": str(home / "evidence.jsonl")}
    return small_sweep(dict.fromkeys(("dim", "depth", "heads", "patch_size")) | own | (parameters or {}), **sections)


def curves(sweep):
    """All that a seed decides."""
    names = ("train_loss", "val_loss", "val_accuracy")
    return [(t.params["lr"], t.state, [[result[name] for name in names] for result in t.history]) for t in sweep.trials]
