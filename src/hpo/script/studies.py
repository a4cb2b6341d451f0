"""Takes over Optuna. All the calls of `optimize` on one study, one after another, are one sweep."""

import inspect
import json
from contextlib import ExitStack
from functools import wraps
from typing import Any
from weakref import WeakSet

import optuna

from hpo.script.script import Script
from hpo.script.study_sweep import OPTUNA, StudySweep
from hpo.storage.files import write_atomically

_STUDIES = "studies.json"
"""The names of the studies that the script has created in a storage, in their order."""


def take_over(script: Script, cleanup: ExitStack) -> None:
    optimize, enqueue_trial, create_study = optuna.Study.optimize, optuna.Study.enqueue_trial, optuna.create_study
    latest: StudySweep | None = None
    names_file, created = script.folder / _STUDIES, 0
    names: list[str] = json.loads(names_file.read_bytes()) if names_file.exists() else []
    replaying: WeakSet[optuna.Study] = WeakSet()
    """The studies whose storage already has what the script does up to their next `optimize`."""

    @wraps(optimize)
    def optimize_as_a_sweep(study: optuna.Study, *arguments: Any, **keywords: Any) -> None:
        nonlocal latest
        options = inspect.signature(optimize).bind(study, *arguments, **keywords)
        options.apply_defaults()
        if not script.begin_search():
            return optimize(study, *arguments, **keywords)
        was_replaying = study in replaying
        replaying.discard(study)
        try:
            if latest is None or latest.study is not study or latest.recorder is not script.recorders[-1]:
                latest = StudySweep(script, script.new_sweep(OPTUNA), study, optimize)
            return latest.optimize(**{name: value for name, value in options.arguments.items() if name != "self"})
        finally:
            script.end_search()
            if was_replaying and latest is not None and latest.journal.has_later_call:
                replaying.add(study)

    @wraps(create_study)
    def create_or_continue_study(**options: Any) -> optuna.Study:
        """A script that creates its study in a database would be refused the second time, or begin another study."""
        nonlocal created
        if not options.get("storage") or not script.is_own_process():
            return create_study(**options)
        earlier, created = next(iter(names[created:]), ""), created + 1
        name = options.get("study_name") or (earlier if earlier.startswith("no-name-") else None)
        if name in names:
            options.update(study_name=name, load_if_exists=True)
        study = create_study(**options)
        if name in names:
            replaying.add(study)
        else:
            names.append(study.study_name)
            write_atomically(names_file, json.dumps(names).encode())
        return study

    @wraps(enqueue_trial)
    def enqueue_once(study: optuna.Study, params: Any, user_attrs: Any = None, skip_if_exists: bool = False) -> None:
        enqueue_trial(study, params, user_attrs, skip_if_exists or study in replaying)

    optuna.Study.optimize = optimize_as_a_sweep  # type: ignore[assignment, method-assign]
    optuna.Study.enqueue_trial = enqueue_once  # type: ignore[assignment, method-assign]
    optuna.create_study = optuna.study.create_study = create_or_continue_study
