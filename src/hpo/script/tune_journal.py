"""Saves all that a Tune search needs in order to go on in another run, and puts it back.

Tune's own snapshot lags by ten seconds or more, lacks the scheduler, and draws each `sample_from` again. Each function
here that saves returns the name and the content of one of the ledger's attachments.
"""

import io
import json
import pickle
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pyarrow.fs import FileType
from ray import cloudpickle
from ray.tune.experiment import Trial
from ray.tune.impl.placeholder import _RefResolver

from hpo.script.generators import generator_states, restore_generators
from hpo.script.recorder import Recorder

_SESSION = "hpo"


def experiment_of(storage: Any) -> tuple[str, bytes]:
    return "experiment", json.dumps([storage.experiment_dir_name, storage._timestamp]).encode()


def return_to_experiment(storage: Any, saved: Mapping[str, bytes]) -> None:
    """An experiment without a name would get a new folder, named for the time."""
    storage.experiment_dir_name, storage._timestamp = json.loads(saved["experiment"])
    storage._create_validation_file()


def store_snapshot(controller: Any) -> None:
    """Copies Tune's snapshot to its storage, where the results of an interrupted search are read from."""
    storage, snapshot = controller._storage, Path(controller.experiment_state_path)
    with storage.storage_filesystem.open_output_stream(f"{storage.experiment_fs_path}/{snapshot.name}") as file:
        file.write(snapshot.read_bytes())


def state_of(trial: Trial, number: int) -> tuple[str, bytes]:
    """Tune's own form is JSON, in which a tuple would become a list, and a whole number that is a key a text."""
    return f"trial/{number}", cloudpickle.dumps(trial)


def search_state_of(controller: Any) -> tuple[str, bytes]:
    """That of the searcher, the callbacks, the scheduler and the stopper."""
    with tempfile.TemporaryDirectory() as folder:
        controller.search_alg.save_to_dir(folder, session_str=_SESSION)
        controller._callbacks.save_to_dir(folder, session_str=_SESSION)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    deciders = None
    with suppress(Exception):  # A later run says so.
        _Pickler(file := io.BytesIO()).dump((controller.scheduler_alg, controller._stopper))
        deciders = file.getvalue()
    return "search", pickle.dumps((files, deciders, controller.search_alg.is_finished(), generator_states()))


def restore(controller: Any, recorder: Recorder, modules: Collection[str]) -> None:
    saved, reporter = recorder.saved, recorder.reporter
    files, deciders, was_finished, generators = pickle.loads(saved["search"])
    for number in range(sum(name.startswith("trial/") for name in saved)):
        trial = _load_trial(controller, saved[f"trial/{number}"])
        trial.status = Trial.PENDING if trial.status == Trial.PAUSED and deciders is None else trial.status
        with patch.object(controller, "_placeholder_resolvers", None):
            controller.add_trial(trial)
    trials = {trial.trial_id: trial for trial in controller.get_trials()}
    controller._live_trials = {trial for trial in trials.values() if not trial.is_finished()}

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        if controller._callbacks.can_restore(folder):
            controller._callbacks.restore_from_dir(folder)
        try:
            controller.search_alg.restore_from_dir(folder)
        except Exception:
            controller.search_alg._counter = len(trials)
            reporter.warn("The script's searcher cannot save itself, so it goes on without what it had learnt.")
    if was_finished:
        controller.search_alg.set_finished()
    if deciders is None:
        reporter.warn("The script's scheduler or stopper cannot be pickled, so it goes on without what it had learnt.")
    else:
        earlier = _Unpickler(io.BytesIO(deciders), trials).load()
        for own, state in zip((controller.scheduler_alg, controller._stopper), earlier, strict=True):
            vars(own).update(vars(state))

    restore_generators(generators)  # Tune's own searcher draws from NumPy's.

    ended = [trial for trial in trials.values() if trial.is_finished()]
    reporter.note(f"Tune has its {len(ended)} trials of earlier runs back. --set name=NEW_NAME would start anew.")
    if controller._fail_fast and any(trial.status == Trial.ERROR for trial in ended):
        reporter.warn("A trial had failed, and `fail_fast` ended the search there for good.")
    if recorder.is_edited:
        reporter.warn("The search keeps the space, the number of samples and the scheduler with which it began.")
    own_callbacks = [type(each) for each in controller._callbacks if type(each).__module__.partition(".")[0] in modules]
    if own_callbacks and ended:
        reporter.warn(f"{own_callbacks[0].__name__} is not called again for those trials.")
    if any(trial.checkpoint and not _exists(trial.checkpoint) for trial in ended):
        reporter.warn(f"Checkpoints of those trials are gone from {controller.experiment_path}.")


def _load_trial(controller: Any, saved: bytes) -> Trial:
    trial = pickle.loads(saved)
    if not trial.is_finished() and trial.checkpoint and not _exists(trial.checkpoint):
        trial_id, trial = trial.trial_id, trial.reset()
        trial.trial_id = trial_id
    # The script's objects, such as references to Ray's store, must be those of this run.
    drawn = trial.config
    trial.resolve_config_placeholders(controller._placeholder_resolvers or {})
    trial.set_config(_with_objects(drawn, trial.config, trial._Trial__unresolved_config))
    return trial  # type: ignore[no-any-return]


def _with_objects(drawn: Any, resolved: Any, unresolved: Any) -> Any:
    """The config that the trial had, with this run's object wherever Tune had put a placeholder for one."""
    if isinstance(unresolved, tuple) and unresolved[:1] == (_RefResolver.TOKEN,):
        return resolved
    if isinstance(unresolved, dict) and isinstance(drawn, dict):
        return {key: _with_objects(value, resolved.get(key), unresolved.get(key)) for key, value in drawn.items()}
    return drawn


def _exists(checkpoint: Any) -> bool:
    return bool(checkpoint.filesystem.get_file_info(checkpoint.path).type != FileType.NotFound)


class _Pickler(cloudpickle.CloudPickler):
    """Schedulers hold trials, which are saved by themselves."""

    def persistent_id(self, value: Any) -> str | None:
        return value.trial_id if isinstance(value, Trial) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, trials: Mapping[str, Trial]) -> None:
        super().__init__(file)
        self._trials = trials

    def persistent_load(self, trial_id: str) -> Trial:
        return self._trials[trial_id]
