"""Brings a sweep's ledger, new or old, in line with today's sweep file and with the files on disk."""

from dataclasses import replace

from hpo.domain.record import SweepRecord, SweepState
from hpo.domain.trial import RESUMABLE, Trial, TrialState
from hpo.spec.changes import describe_changes, require_compatible
from hpo.spec.space import Space
from hpo.sweep.keeper import Keeper
from hpo.sweep.observer import Observer


def open_ledger(keeper: Keeper, wanted: SweepRecord, space: Space, observer: Observer) -> tuple[Space, int]:
    """Returns the space with the sweep's own defaults, and how many failed trials get another go."""
    ledger = keeper.ledger
    if not ledger.exists:
        ledger.write(sweep=wanted)
        return space, 0

    before = ledger.sweep
    space = space.with_defaults(before.defaults)
    trials = [keeper.caught_up(t).at_rest() if t.state in RESUMABLE else t for t in ledger.trials]
    require_compatible(before, wanted, space, trials)
    trials = [replace(trial, in_space=space.contains(trial.config)) for trial in trials]
    retried = [] if before.state is SweepState.FINISHED else before.failing
    trials = [_forgiven(trial) if trial.number in retried else trial for trial in trials]

    observer.note(f"Continuing with {len(trials)} trials and {sum(t.epochs_done for t in trials)} finished epochs.")
    for change in describe_changes(before.settings, wanted.settings):
        observer.note(f"Changed {change}")
    if outside := [str(trial.number) for trial in trials if not trial.in_space]:
        listed = ", ".join(outside[:20]) + ", ..." * (len(outside) > 20)
        observer.note(f"{len(outside)} trial(s) are outside the space now, and cannot win: {listed}")

    kept = {name: getattr(before, name) for name in ("uuid", "created_at", "seconds", "mlflow_run_id", "state")}
    changed = [trial for trial, old in zip(trials, ledger.trials, strict=True) if trial != old]
    ledger.write(*changed, sweep=replace(wanted, defaults=space.defaults, **kept))
    keeper.trim(keeper.checkpoints.trials_on_disk())
    return space, len(retried)


def _forgiven(trial: Trial) -> Trial:
    """A failure that halted the sweep uses no budget: the trial is tried again, or else not counted."""
    if trial.in_space:
        return replace(trial, state=TrialState.PAUSED, error=None).at_rest()
    return replace(trial, excused=True)
