"""Ties each trial to the version of the user's code that trained it, and refuses an edit that was not accepted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpo.config.document import Document
from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.core.hyperparameter import Config
from hpo.core.task import Task
from hpo.core.trial import Trial
from hpo.storage.folder import BUILDERS, keep_copies
from hpo.storage.records import SweepRecord
from hpo.user_code.source_code import CODE, SourceCode


class CodeVersions:
    def __init__(self, task: Task, folder: Path) -> None:
        self._task, self._folder = task, folder
        self._earlier: dict[str, SourceCode] = {}
        """The code of the last run, by the name of the input, where it is not today's."""

    def todays_digest(self, config: Config) -> str | None:
        """None if a trial with this configuration runs no code of the user's."""
        name = self._input_of(config)
        return self._task.code[name].digest if name else None

    def is_outdated(self, trial: Trial) -> bool:
        """Whether the trial keeps to code that has been edited since."""
        return self._task.trials_keep_their_code and trial.code_digest not in (None, self.todays_digest(trial.config))

    def code_for_job(self, trial: Trial) -> SourceCode | None:
        """The earlier code that the trial keeps to. None is today's."""
        name = self._input_of(trial.config)
        if name is None or not self.is_outdated(trial):
            return None
        stored = SourceCode.stored(place := self._folder / CODE / str(trial.code_digest))
        if stored.digest != trial.code_digest:
            raise InputError(
                f"Trial {trial.number} was trained with the code in {place}, which is missing or has been edited. "
                "Restore it, or start a new sweep with --set name=NEW_NAME."
            )
        return replace(self._task.code[name], files=stored.files)

    def review(
        self, before: SweepRecord, trials: Sequence[Trial], document: Document, accepted: str | None
    ) -> list[str]:
        """Raises if code with a score has been edited, unless that is `accepted`. Returns the edited files."""
        versions = {name: self._of_last_run(name, before) for name in self._task.code}
        self._earlier = {name: code for name, code in versions.items() if code is not None}
        scored = [trial for trial in trials if before.metric.score(trial) is not None]
        # Going back to a version that has scores here needs no acceptance.
        names = {self._input_of(trial.config) for trial in scored} - {
            self._input_of(trial.config) for trial in scored if trial.code_digest == self.todays_digest(trial.config)
        }
        edited = {name: self._task.code[name] for name in self._earlier if name in names}
        files = sorted({file for name, code in edited.items() for file in code.differences(self._earlier[name])})
        # It starts with a letter, so that YAML never reads it as a number.
        version = f"v{digest(sorted(code.digest for code in edited.values()))[:8]}"
        if edited and accepted != version:
            copy = next(self._earlier[name].folders[0] for name in edited)
            afterwards = (
                "Earlier trials then keep their scores, and the code that trained them."
                if self._task.trials_keep_their_code
                else "Earlier scores then stand, and paused trials resume with the new code."
            )
            raise document.error(
                ("parameters", "model") if before.settings.data else tuple(before.settings.subjects),
                f"The code in {', '.join(files)} has changed since it produced the scores of sweep "
                f"'{before.settings.name}', so new trials may not compare with those. Either restore it from {copy}, "
                "or start a new sweep with --set name=NEW_NAME, or accept this edit with "
                f"--set accept_code={version}. {afterwards}",
            )
        return files

    def with_code_digest(self, trial: Trial) -> Trial:
        """Fills in the digest of a trial from before they were recorded. To be called after `review`."""
        if trial.code_digest is not None or (name := self._input_of(trial.config)) is None:
            return trial
        return replace(trial, code_digest=self._earlier.get(name, self._task.code[name]).digest)

    def keep_copies(self) -> None:
        """Stores today's code, and that of a sweep of format 1, before the ledger comes to name them."""
        for code in (*self._task.code.values(), *(code for code in self._earlier.values() if code.main)):
            keep_copies(self._folder, code.files_to_keep())

    def _input_of(self, config: Config) -> str | None:
        return next((name for name in self._task.inputs_of(config) if name in self._task.code), None)

    def _of_last_run(self, name: str, before: SweepRecord) -> SourceCode | None:
        """None if that is today's code, or if the last run had none of this name."""
        today = self._task.code[name]
        if (recorded := before.task.inputs.get(name, before.task.code_digest)) == today.digest:
            return None
        if recorded is not None:
            earlier = SourceCode.stored(self._folder / CODE / recorded)
        elif today.main and (copy := self._folder / BUILDERS / today.main).is_file():
            # Format 1 recorded no digest, and kept the builder's file without its imports.
            earlier = replace(today, files={**today.files, today.main: copy.read_bytes()}, folders=(copy.parent,))
        else:
            return None
        return None if earlier.digest == today.digest else earlier
