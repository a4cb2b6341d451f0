"""Which checkpoint files are kept. This is what bounds a sweep's use of the disk."""

from hpo.domain.metric import Metric
from hpo.domain.ranking import Ranking
from hpo.domain.trial import RESUMABLE, Trial, TrialState
from hpo.store.checkpoints import Checkpoints


def wanted_weights(ranking: Ranking, keep_checkpoints: int) -> set[int]:
    """The trials whose best weights stay after they end: the best, and those awaiting confirmation."""
    wanted = {trial.number for trial in (*ranking.keepers(keep_checkpoints), *ranking.finalists)}
    for finalist in ranking.finalists:
        if not ranking.confirmed or finalist is ranking.winner:
            wanted |= {replica.number for replica in ranking.replicas(finalist) if replica.test is None}
    return wanted


def trim(checkpoints: Checkpoints, trial: Trial, metric: Metric, *, weights: bool, state: bool) -> None:
    """Deletes all that the trial does not need. `weights` and `state` keep those of one that has ended."""
    # The epoch before the last stays too, to fall back on if the last one's file is damaged.
    resumable = state or trial.state in RESUMABLE
    states = [epoch for epoch in (trial.epochs_done - 1, trial.epochs_done) if epoch > 0 and resumable]
    spans = [*states, *([trial.epochs_done] if weights and trial.history else [])]
    checkpoints.keep_only(
        trial.number,
        states=states,
        weights={metric.best_epoch(trial.history[:epoch]).epoch for epoch in spans},
        up_to=trial.epochs_done if trial.state is TrialState.RUNNING else None,
    )
