"""Keeps the ledger and the checkpoint files in agreement, and the disk use bounded."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hpo.core.ranking import Ranking
from hpo.core.trial import Trial, TrialState
from hpo.storage.ledger import Ledger


class CheckpointManager:
    """Files are deleted only after the ledger has recorded why, so a kill in between loses nothing."""

    def __init__(self, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self.ledger, self._warn = ledger, warn
        self._spared: set[int] = set()
        """The trials that have ended and still have files."""

    def with_saved_results(self, trial: Trial) -> Trial:
        """The trial with any results that its worker has saved and the ledger does not have yet."""
        progress = self.ledger.checkpoints.progress(trial.number)
        if progress is None:
            return trial
        saved, known = (len(progress.history), progress.done), (len(trial.history), trial.done)
        if saved < known or (saved == known and progress.suggestions == trial.suggestions):
            return trial
        drawn = progress.suggestions.params if progress.suggestions else {}
        return replace(trial, **vars(progress), params={**trial.params, **drawn})

    def rewound_to_checkpoint(self, trial: Trial) -> Trial:
        """The trial as of the checkpoint that it will resume from. Later results are dropped, and trained again."""
        rewound = replace(trial, history=self.ledger.checkpoints.resumable_history(trial), done=False)
        if len(rewound.history) < len(trial.history) or trial.done:
            self.ledger.checkpoints.forget_progress(trial.number)
        if rewound.epochs_done < trial.checkpoint_epoch:
            plan = f"falls back to epoch {rewound.epochs_done:g}" if rewound.history else "starts again"
            self._warn(f"The checkpoint of trial {trial.number} is missing or damaged, so the trial {plan}.")
        return rewound

    def has_lost_weights(self, trial: Trial) -> bool:
        """Whether the trial saved weights, and its best are now missing or damaged."""
        saved_any = self.ledger.sweep.metric.best_weights(trial.history) is not None
        return saved_any and self.ledger.checkpoints.best_weights(trial) is None

    def trim_running(self, trial: Trial) -> None:
        assert trial.state is TrialState.RUNNING
        self.ledger.checkpoints.trim(trial, keep_weights=True, keep_state=True)

    def trim(self, changed: Iterable[int]) -> None:
        """Deletes what the `changed` trials no longer need, and the weights of trials that they have overtaken."""
        sweep, trials, checkpoints = self.ledger.sweep, self.ledger.trials, self.ledger.checkpoints
        wanted: set[int] = set()
        if any(result.weights for trial in trials for result in trial.history):  # Ranking a thousand trials is slow.
            wanted = _trials_that_keep_weights(sweep.rank(trials), sweep.settings.keep_checkpoints)
        spared = wanted | set(sweep.failing)  # A failure that halts the sweep is resumed by the next run.
        for number in {*changed, *(self._spared - spared)}:
            if number < len(trials):
                checkpoints.trim(trials[number], keep_weights=number in wanted, keep_state=number in sweep.failing)
        self._spared = spared


def _trials_that_keep_weights(ranking: Ranking, keep_checkpoints: int) -> set[int]:
    """The best trials, and those that await confirmation."""
    wanted = {trial.number for trial in (*ranking.best_to_keep(keep_checkpoints), *ranking.finalists)}
    for finalist in ranking.finalists:
        if not ranking.confirmed or finalist is ranking.winner:
            wanted |= {replica.number for replica in ranking.replicas(finalist) if replica.test is None}
    return wanted
