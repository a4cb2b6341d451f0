"""Turns the search's decisions into jobs, and the jobs' endings into ledger entries. Knows no Ray."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpo.domain.card import ModelCard
from hpo.domain.errors import NoResultError, StorageError
from hpo.domain.hyperparameter import Config
from hpo.domain.job import Ending, Job, Outcome, derive_seed
from hpo.domain.record import SweepRecord, SweepState
from hpo.domain.trial import Trial, TrialState
from hpo.search.decisions import Continue, Decision, Evaluate, Start
from hpo.search.strategy import Strategy
from hpo.spec.schema import Settings
from hpo.spec.space import Space
from hpo.store.ledger import Ledger
from hpo.sweep.failures import Failures
from hpo.sweep.keeper import Keeper
from hpo.sweep.observer import Observer
from hpo.sweep.opening import open_ledger

WORKER_RETRIES = 3
"""How often a job is retried when its worker dies without finishing an epoch."""
_CLOCK_SAVED_EVERY_SECONDS = 5
_STATES = {Ending.DIVERGED: TrialState.DIVERGED, Ending.OUT_OF_MEMORY: TrialState.OUT_OF_MEMORY}


class Coordinator:
    def __init__(
        self,
        ledger: Ledger,
        record: SweepRecord,
        settings: Settings,
        space: Space,
        *,
        card: Callable[[Config], ModelCard],
        observer: Observer,
        stopwatch: Callable[[], float],
    ) -> None:
        """`stopwatch` gives the seconds since this run began."""
        self.ledger, self._settings, self._card, self._observer = ledger, settings, card, observer
        self._keeper = Keeper(ledger, observer.warn)
        self._space, retried = open_ledger(self._keeper, record, space, observer)
        self._strategy = Strategy(settings, self._space, ledger.sweep.lessons)
        self._failures = Failures(observer, retried)
        self._stopwatch, self._earlier_seconds = stopwatch, ledger.sweep.seconds
        self._jobs: dict[int, Job] = {}
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._waiting_since: tuple[int, int] | None = None
        self._halt: str | None = None

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + self._stopwatch()

    def has_work(self) -> bool:
        """Whether Ray is needed at all. If so, the sweep is now running."""
        if self._decide(workers=1) is None:
            return False
        self._write(state=SweepState.RUNNING)
        return True

    def next_job(self, workers: int) -> Job | None:
        situation = (self.ledger.revision, len(self._jobs))
        if self._halt or self._failures.should_halt(self.ledger) or situation == self._waiting_since:
            return None
        decision = self._decide(workers)
        if decision is None or (isinstance(decision, Evaluate) and decision.trial in self._jobs):
            self._waiting_since = situation
            return None
        trial, until_epoch, deadline = self._trial_for(decision), None, None
        if not isinstance(decision, Evaluate):
            until_epoch = decision.until_epoch
            deadline = None if decision.seconds is None else time.time() + decision.seconds
            trial = replace(trial, state=TrialState.RUNNING, target_epoch=until_epoch)
        self._write(trial := replace(trial, attempt=trial.attempt + 1))
        card = self._card(self._space.complete(trial.config))
        metric, costs = self.ledger.sweep.metric.name, {name: getattr(trial, name) for name in self._strategy.measured}
        job = Job(trial.number, trial.attempt, card, trial.seed, metric, trial.history, until_epoch, deadline, costs)
        self._jobs[trial.number] = job
        return job

    def poll(self) -> None:
        """Adopts the epochs that running trials have finished."""
        running = [trial for number in self._jobs if (trial := self.ledger.trials[number]).state is TrialState.RUNNING]
        advanced = [found for trial in running if (found := self._keeper.caught_up(trial)) is not trial]
        if advanced or self.seconds - self.ledger.sweep.seconds > _CLOCK_SAVED_EVERY_SECONDS:
            self._write(*advanced)
        for trial in advanced:
            self._keeper.trim_running(trial)

    def job_ended(self, job: Job, outcome: Outcome) -> None:
        if self._jobs.get(job.trial) != job:
            return  # A superseded attempt.
        del self._jobs[job.trial]
        trial = self._keeper.caught_up(self.ledger.trials[job.trial]).at_rest()
        failing = self.ledger.sweep.failing
        if outcome.ending is Ending.DONE:
            trial, failing = replace(trial, test=outcome.test), []
        elif outcome.ending is Ending.NOT_SAVED:
            raise StorageError(outcome.error)
        elif outcome.ending is Ending.WORKER_DIED and self._may_retry(trial):
            self._observer.warn(
                f"The worker of trial {trial.number} died. It continues after epoch {trial.epochs_done}."
            )
        elif job.until_epoch is None:
            self._halt = f"Trial {trial.number} won, but its test evaluation failed:\n{outcome.error}"
        else:
            trial = replace(trial, state=_STATES.get(outcome.ending, TrialState.FAILED), error=outcome.error)
            failing = failing if trial.state is TrialState.DIVERGED else [*failing, trial.number]
            self._failures.announce(trial)
        self._write(trial, failing=failing)
        self._keeper.trim([trial.number])
        if job.until_epoch is not None and outcome.ending is Ending.DONE:
            self._observer.job_ended(trial, self.ledger.sweep)

    def finish(self) -> None:
        """Records how the sweep ended, and raises if that was without a winner."""
        error = NoResultError(self._halt) if self._halt else self._failures.verdict(self.ledger)
        state, message = (SweepState.FAILED, str(error)) if error else (SweepState.FINISHED, None)
        # A run that had nothing to do costs none of the time budget.
        seconds = self.seconds if self.ledger.sweep.state is SweepState.RUNNING else self.ledger.sweep.seconds
        self._write(state=state, error=message, seconds=seconds)
        if error:
            raise error

    def suspend(self) -> None:
        """Puts the running trials to rest, with every epoch that they finished."""
        running = [trial for trial in self.ledger.trials if trial.state is TrialState.RUNNING]
        self._write(*(self._keeper.caught_up(trial).at_rest() for trial in running), state=SweepState.INTERRUPTED)
        self._keeper.trim(trial.number for trial in running)

    def _decide(self, workers: int) -> Decision | None:
        if evicted := self._strategy.evictions(self.ledger.trials):
            self._write(*(replace(trial, state=TrialState.STOPPED) for trial in evicted))
            self._keeper.trim(trial.number for trial in evicted)
        limit = self._settings.budget.time
        seconds_left = None if limit is None else limit - self.seconds
        decision = self._strategy.decide(self.ledger.trials, seconds_left=seconds_left, workers=workers)
        if self._jobs or isinstance(decision, Start | Continue):
            return decision

        trials = self.ledger.trials
        needed = trials[decision.trial] if decision else self.ledger.sweep.rank(trials).winner
        if needed is None or self._keeper.has_weights(needed):
            return decision
        if seconds_left is not None and seconds_left < 2 * needed.seconds:
            self._halt = (
                f"The weights of trial {needed.number} are missing or damaged. Raise budget.time to retrain it."
            )
            return None
        self._write(replace(self._keeper.resumable(needed), test=None, target_epoch=needed.epochs).at_rest())
        return self._decide(workers)

    def _trial_for(self, decision: Decision) -> Trial:
        if isinstance(decision, Evaluate):
            return self.ledger.trials[decision.trial]
        if isinstance(decision, Continue):
            return self._keeper.resumable(self.ledger.trials[decision.trial])
        number, point = len(self.ledger.trials), decision.point
        seed = derive_seed(self._settings.search.seed, "trial", number)
        return Trial(number, point.params, point.config, seed, replica_of=decision.replica_of, created_at=time.time())

    def _may_retry(self, trial: Trial) -> bool:
        self._deaths[trial.number, trial.epochs_done] += 1
        return self._deaths[trial.number, trial.epochs_done] <= WORKER_RETRIES

    def _write(self, *trials: Trial, **changes: Any) -> None:
        self.ledger.write(*trials, sweep=replace(self.ledger.sweep, **{"seconds": self.seconds, **changes}))
