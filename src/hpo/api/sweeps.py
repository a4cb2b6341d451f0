"""`hpo.run`, `hpo.refit`, `hpo.stop` and `hpo.add`."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from hpo.api.inputs import as_path, assignments, kept_in, plain_sweep, sweep_folder
from hpo.config.document import document_of
from hpo.core.errors import InputError
from hpo.datasets.in_memory import is_by_split
from hpo.display.notebook import python_reporter
from hpo.engine.ray_engine import RayEngine
from hpo.results.sweep import Sweep
from hpo.storage.folder import StrPath, find_sweep
from hpo.sweep import steering
from hpo.sweep.runner import run_sweep
from hpo.workflows.starter import is_image_path, sweep_file_for


def run(
    sweep: Any,
    output: StrPath | None = None,
    *,
    time: str | float | None = None,
    max_size: str | None = None,
    max_latency: str | None = None,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> Sweep:
    """Runs a sweep to its end. Called again with the same sweep or the same images, it continues.

    Args:
        sweep: Labelled images, for which hpo chooses the search: the path of a folder, a table or an archive, a
            DataFrame of paths and labels, a pair `(images, labels)` of arrays, tensors or lists, a torch Dataset, a
            Hugging Face dataset, or a dict of those with the keys `train`, `val` and `test`.
            Or a search of your own: the path of a sweep file, or a dict of the same shape. In a dict, `data` may be
            any of those images, a function from a file or a notebook may stand in place of `"file.py:name"`, and
            `parameters` may hold Tune's distributions.
        output: The folder that holds sweeps. The default is `HPO_OUTPUT`, else `experiments/runs`.
        time: The time budget, such as `"5m"`, or in seconds. For images, the default is 10 minutes.
        max_size, max_latency: The most that the exported ONNX file may take, such as `"15MB"` and `"20ms"`.
        name: The sweep's name. The default is that of the folder or the file, and else `sweep`.
        settings: Changes by their dotted keys, as `--set` takes them: `{"data.columns.label": "dx"}`.
        address: A Ray cluster to join, as `HOST:PORT` or `auto`. Without it, a Ray that this process has already
            initialised is used and left running, and if there is none, a private one is started.

    Raises:
        HpoError: The input is bad, or the sweep ended without a winner.

    Example:
        >>> sweep = hpo.run("photos/", time="5m")
        >>> sweep.best.params, sweep.best.test_accuracy
    """
    named = {"name": name, "budget.time": time, "limits.size": max_size, "limits.latency": max_latency}
    began, changes = monotonic(), [*assignments(named), *assignments(settings)]
    with python_reporter() as reporter:
        if isinstance(sweep, Mapping) and not is_by_split(sweep):
            sweep = plain_sweep(sweep, sweep_folder(name or sweep.get("name", "sweep"), output), reporter)
        elif not isinstance(sweep, str | os.PathLike):
            folder = sweep_folder(name or "sweep", output)
            sweep, changes = kept_in(folder, sweep, reporter), [*assignments({"name": folder.name}), *changes]
        if not isinstance(sweep, Mapping) and is_image_path(sweep := Path(sweep).expanduser()):
            sweep, downloading = sweep_file_for(sweep, output, changes, reporter, address)
            began += downloading
        return run_sweep(sweep, output, engine=RayEngine(address), reporter=reporter, overrides=changes, began=began)


def refit(
    sweep: StrPath,
    destination: StrPath,
    *,
    epochs: int | None = None,
    data: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> Path:
    """Trains a winner's settings on all the labelled images, and exports the model. It has no test score of its own.

    Args:
        sweep: A `Sweep`, or its folder or name.
        destination: The folder to write, which is returned.
        epochs: The default is as many as the winner had.
        data: The path of other images than the sweep's.
        settings, address: As for `run`.

    Example:
        >>> classifier = hpo.load_model(hpo.refit(sweep, "final/"))
    """
    from hpo.workflows.refit import refit as run_refit

    folder = as_path(destination, "The destination")
    with python_reporter() as reporter:
        summary = run_refit(
            str(as_path(sweep, "The sweep")),
            folder.absolute(),
            epochs=epochs,
            images=None if data is None else as_path(data, "`data`").absolute(),
            overrides=assignments(settings),
            engine=RayEngine(address),
            reporter=reporter,
        )
        reporter.note("\n".join(summary))
    return folder


def stop(sweep: StrPath, trial: int | None = None) -> None:
    """Stops a sweep that another process or thread is running, as Ctrl-C would, or one of its trials for good.

    Args:
        sweep: A `Sweep`, or its folder or name.
        trial: The number of the one trial to stop. That works between runs too.

    Example:
        >>> hpo.stop("runs/vit", trial=7)
    """
    steering.stop(as_path(sweep, "The sweep"), trial)


def add(sweep: StrPath, params: Mapping[str, Any] | None = None, *, from_trial: int | None = None) -> int | None:
    """Has a sweep try a configuration next. Returns the trial's number, or None if it waits for the sweep's next run.

    Args:
        sweep: A `Sweep`, or its folder or name.
        params: Values of the sweep's parameters. Any other has its `start` value, or is drawn.
        from_trial: The number of a trial whose other parameters and whose checkpoint the new one starts from.

    Example:
        >>> hpo.add("runs/vit", {"lr": 1e-4}, from_trial=3)
    """
    if not isinstance(params or {}, Mapping):
        raise InputError(f"`params` is a {type(params).__name__}. Give a dict, such as {{'lr': 0.001}}.")
    values = document_of({"params": params or {}}).data["params"]
    return steering.add(
        find_sweep(as_path(sweep, "The sweep")), values, from_trial, partial(warnings.warn, stacklevel=4)
    )
