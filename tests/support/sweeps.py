"""Small sweeps on real images, and a way to run one in this process, without Ray or MLflow."""

import time
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from ruamel.yaml import YAML

from hpo.results.sweep import Sweep
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.folder import hold
from hpo.storage.ledger import Ledger
from hpo.sweep.controller import Controller
from hpo.sweep.plan import make_plan, read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.runner import copy_builders
from hpo.vision.data.batch_loader import BatchLoader
from hpo.vision.data.cache import cache_folder
from hpo.vision.training.jobs import run_job

GARMENTS = {"trouser": 1, "sandal": 5, "bag": 8}


@cache
def garments(label, count):
    """28 px grey pictures of one Fashion-MNIST class."""
    with files("hpo.vision.data.sample").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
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


class Notes(ProgressReporter):
    """Keeps what a run says."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, message):
        self.lines.append(message)

    def __contains__(self, text):
        return any(text in line for line in self.lines)


class LocalCheckpointIO:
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
    plan.model_factory.fetch_pretrained(plan.space)
    folder, loader = output / plan.settings.name, BatchLoader(plan.images, torch.device("cpu"))
    with hold(folder):
        controller = Controller(
            Ledger(folder),
            plan.record(),
            plan.settings,
            plan.space,
            card=plan.model_factory.card,
            reporter=notes,
            stopwatch=lambda: time.monotonic() - began,
        )
        copy_builders(plan, folder)
        done, has_work = 0, controller.has_work()
        while has_work and done != jobs and (job := controller.next_job(1)):
            controller.job_ended(job, run_job(job, loader, plan.model_factory.assets, LocalCheckpointIO(folder, job)))
            done += 1
        if done != jobs:
            controller.finish()
    return Sweep(folder)


def witnessed_sweep(home, parameters=None, **sections):
    """A sweep of `nets.faulty`, whose workers write their evidence into `home`."""
    own = {"model": "tests.support.nets:faulty", "evidence": str(home / "evidence.jsonl")}
    return small_sweep(dict.fromkeys(("dim", "depth", "heads", "patch_size")) | own | (parameters or {}), **sections)


def curves(sweep):
    """All that a seed decides."""
    names = ("train_loss", "val_loss", "val_accuracy")
    return [(t.params["lr"], t.state, [[result[name] for name in names] for result in t.history]) for t in sweep.trials]
