"""Looks after the MLflow runs that a user's objective logs itself. Nothing here imports MLflow before the user has."""

import fcntl
import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress

_SWEEP_TAG, _TRIAL_TAG = "hpo.logged_in_sweep", "hpo.logged_by_trial"


def create_local_store_once() -> None:
    """Workers that open a new SQLite store at the same moment each begin to create its tables, and break it."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or not mlflow.get_tracking_uri().startswith("sqlite:"):
        return
    folder = os.open(os.curdir, os.O_RDONLY)
    try:
        with suppress(Exception):  # The objective meets the same fault if it does use the store.
            fcntl.flock(folder, fcntl.LOCK_EX)
            mlflow.MlflowClient()
    finally:
        os.close(folder)


def tag_runs(running: Callable[[], tuple[str, int] | None]) -> None:
    """Tags each run that is started from now on with the sweep's id and the trial's number, if one is `running`."""
    from mlflow.tracking.context.abstract_context import RunContextProvider
    from mlflow.tracking.context.registry import _run_context_provider_registry

    class TrialContext(RunContextProvider):
        def in_context(self) -> bool:
            return running() is not None

        def tags(self) -> dict[str, str]:
            return dict(zip((_SWEEP_TAG, _TRIAL_TAG), map(str, running() or ()), strict=True))

    _run_context_provider_registry.register(TrialContext)


def delete_runs_of_unfinished_trials(sweep_id: str, finished: Collection[int]) -> int:
    """Those trials run again, and would be there twice. MLflow can restore a deleted run. Returns their number."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None:
        return 0
    query = f"tags.`{_SWEEP_TAG}` = '{sweep_id}'"
    runs = mlflow.search_runs(filter_string=query, search_all_experiments=True, output_format="list")
    repeated = [run for run in runs if int(run.data.tags[_TRIAL_TAG]) not in finished]
    for run in repeated:
        mlflow.delete_run(run.info.run_id)
    return len(repeated)
