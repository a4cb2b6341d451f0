"""Keeps the ledger and the checkpoint files in agreement."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hpo.core.job import Progress
from hpo.core.trial import Trial, TrialState
from hpo.storage.checkpoints import Checkpoints, trim, wanted_weights
from hpo.storage.ledger import Ledger


class CheckpointManager:
    """Files are deleted only after the ledger has recorded why, so a kill in between loses nothing."""

    def __init__(self, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self.ledger, self._warn = ledger, warn
        self.checkpoints = Checkpoints(ledger.folder)
        self._spared: set[int] = set()

    def caught_up(self, trial: Trial) -> Trial:
        """The trial with any finished epochs that the ledger lacks."""
        progress = self.checkpoints.newest(trial.number, self.ledger.sweep.metric, after=trial.epochs_done)
        return trial if progress is None else _with_progress(trial, progress)

    def resumable(self, trial: Trial) -> Trial:
        """The trial as far as its files can take it, which is further back if some are damaged."""
        progress = self.checkpoints.newest(trial.number, self.ledger.sweep.metric)
        found = replace(trial, history=()) if progress is None else _with_progress(trial, progress)
        if found.epochs_done < trial.epochs_done:
            plan = f"falls back to epoch {found.epochs_done}" if found.history else "starts again"
            self._warn(f"The checkpoint of trial {trial.number} is missing or damaged, so the trial {plan}.")
        return found

    def has_weights(self, trial: Trial) -> bool:
        return self.checkpoints.best_weights(trial, self.ledger.sweep.metric) is not None

    def trim_running(self, trial: Trial) -> None:
        assert trial.state is TrialState.RUNNING
        trim(self.checkpoints, trial, self.ledger.sweep.metric, weights=False, state=True)

    def trim(self, changed: Iterable[int]) -> None:
        """Deletes what the `changed` trials no longer need, and what they have pushed out of the best."""
        sweep, trials = self.ledger.sweep, self.ledger.trials
        wanted = wanted_weights(sweep.rank(trials), sweep.settings["keep_checkpoints"])
        spared = wanted | set(sweep.failing)
        for number in {*changed, *(self._spared - spared)}:
            if number < len(trials):
                trim(
                    self.checkpoints,
                    trials[number],
                    sweep.metric,
                    weights=number in wanted,
                    state=number in sweep.failing,
                )
        self._spared = spared


def _with_progress(trial: Trial, progress: Progress) -> Trial:
    return replace(trial, **vars(progress))
