"""Downloads a checkpoint by its MLflow URI."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hpo.config.secrets import redact
from hpo.core.errors import HpoError, InputError, NoResultError
from hpo.core.task import VISION
from hpo.host.environment import environment
from hpo.storage.folder import mlflow_home, output_folder
from hpo.tracking import content, embedded
from hpo.tracking.attributes import restore_attributes
from hpo.tracking.client import QUIET, remedy, summary

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_RUN = re.compile(r"runs:/(?P<id>\w+)(/checkpoint)?/?")
_MODEL = re.compile(r"models:/.*|runs:/\w+/model(-\d+)?/?")
"""The second form is that of MLflow 2."""
_RUN_PAGE = re.compile(r"(?P<server>https?://[^#]*?)/?#/experiments/\w+/runs/(?P<id>\w+)([/?].*)?")


def is_mlflow_uri(place: str) -> bool:
    return re.match(r"(runs|models|https?):/", place) is not None


@contextmanager
def download_checkpoint(place: str, trial: int | None) -> Iterator[tuple[str, Path]]:
    """Takes `runs:/ID`, `models:/NAME@ALIAS` or the address of a run's page.

    Yields the kind of the sweep's task, and a temporary folder with the checkpoint.
    """
    page = _RUN_PAGE.fullmatch(place)
    if not (run := page or _RUN.fullmatch(place)) and not _MODEL.fullmatch(place):
        raise InputError(f"{redact(place)} names no run. Give runs:/RUN_ID, or the address of a run's page in MLflow.")
    if not run and trial is not None:
        raise InputError(f"{place} is one model. For --trial, give the sweep's runs:/RUN_ID.")
    with environment(QUIET), tempfile.TemporaryDirectory() as folder:
        server = page["server"] if page else _default_server()
        with environment({"MLFLOW_TRACKING_URI": server}):  # `models:/` is looked up there, whatever is passed.
            try:
                found = _download(server, place, run["id"] if run else None, trial, folder)
            except HpoError:
                raise
            except Exception as error:
                raise InputError(
                    f"{redact(place)} cannot be read from MLflow at {redact(server)}: {summary(error, server)}. "
                    f"{remedy(error) or 'Check it, and MLFLOW_TRACKING_URI'}."
                ) from None
        yield found


def _default_server() -> str:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if not mlflow_home(output_folder()).is_dir():
        raise InputError("Set MLFLOW_TRACKING_URI to the MLflow server that has this model.")
    return embedded.prepare(output_folder())


def _download(server: str, place: str, run_id: str | None, trial: int | None, folder: str) -> tuple[str, Path]:
    import mlflow

    mlflow.set_tracking_uri(server)
    if run_id is None:
        return VISION, Path(mlflow.artifacts.download_artifacts(place, dst_path=folder))
    client = mlflow.MlflowClient()
    run = _run_with_weights(client, run_id, trial)
    task = run.data.tags.get(content.TASK_TAG, VISION)  # Runs of format 1 have no such tag.
    checkpoint = Path(client.download_artifacts(run.info.run_id, content.CHECKPOINT, folder))
    restore_attributes(checkpoint)
    return task, checkpoint


def _run_with_weights(client: "MlflowClient", run_id: str, trial: int | None) -> "Run":
    """The run of the trial that is meant. A sweep's run stands for its winner."""
    run = client.get_run(run_id)
    if content.SWEEP_TAG not in (tags := run.data.tags):
        raise InputError(f"The run {run_id} is not one of hpo's.")
    if trial is not None or tags[content.KEY_TAG] == content.PARENT:
        if (number := tags.get(content.BEST_TRIAL_TAG) if trial is None else trial) is None:
            raise NoResultError(f"The sweep {run.info.run_name} has no winner yet, since no trial is trained in full.")
        query = f"tags.`{content.SWEEP_TAG}` = '{tags[content.SWEEP_TAG]}' and tags.`{content.KEY_TAG}` = '{number}'"
        if not (found := client.search_runs([run.info.experiment_id], query)):
            raise InputError(f"MLflow has no trial {number} of this sweep.")
        run = found[0]
    if run.data.tags.get(content.CHECKPOINT_TAG, content.UPLOADING) == content.UPLOADING:
        raise NoResultError(
            f"MLflow has no weights for {run.info.run_name}. They are sent when a trial pauses or ends, and only the "
            "best `keep_checkpoints` are kept."
        )
    return run
