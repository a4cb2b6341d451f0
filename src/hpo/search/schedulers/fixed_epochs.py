"""The scheduler for a fixed number of epochs: successive halving, which under a time budget ends in time to finish."""

import math
from dataclasses import replace

from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState, full_length
from hpo.search.rungs import Rungs, full_seconds
from hpo.search.schedulers.base import BaseScheduler
from hpo.search.schedulers.decisions import Continue, Start
from hpo.search.schedulers.time_budget import TimeLeft


class FixedEpochsScheduler(BaseScheduler):
    def describe(self, epochs: float) -> str:
        if self.searcher.space.schema.is_define_by_run:
            prunes = self.settings.search.early_stopping != "none"
            return "`trial.should_prune` is true below the median of earlier trials" if prunes else "none"
        if self.halving.measured_length is not None and self.halving.num_rungs > 1:
            return "once one trial has ended, the worst are stopped after a part of its number of results"
        if self.halving.measured_length is not None:
            return "none"
        *early, full = sorted(set(self.halving.rung_epochs(epochs)))
        if full == math.inf:
            return "none: each trial runs until the function returns. Set `epochs` to stop the worst early."
        return f"only the best go on after epoch {' and '.join(map(str, early))} of {full}" if early else "none"

    def _weighs_cost(self) -> bool:
        # A Pareto search wants slow and quick models alike.
        return self.settings.budget.time is not None and len(self.settings.objectives) == 1

    def _longest_confirmation_seconds(self) -> float:
        return self.policy.confirmation_fraction * (self.settings.budget.time or math.inf)

    def _search(self, ranking: Ranking, rungs: Rungs, time: TimeLeft | None, workers: int) -> Start | Continue | None:
        if time is None:
            return self._explore(ranking, rungs, None)
        exploring_seconds, to_finish = self._divide_time(rungs, time)
        waiting = [trial for trial in to_finish if trial.state is TrialState.PAUSED and time.has_room_for(trial)]
        if waiting and exploring_seconds <= 0:
            decision: Start | Continue | None = Continue(waiting[0].number, waiting[0].epochs)
        else:
            decision = self._explore(ranking, rungs, time)
        if decision is None:
            return None
        config = decision.point.config if isinstance(decision, Start) else ranking.trials[decision.trial].config
        # No time is reserved for finishing a trial of unknown length, nor for one whose job is to finish it.
        if exploring_seconds > 0 and decision.until_epoch < full_length(config):
            return replace(decision, pause_after=exploring_seconds)
        # The rest of the time is the confirmation's.
        return replace(decision, pause_after=time.for_training) if ranking.finalists else decision

    def _explore(self, ranking: Ranking, rungs: Rungs, time: TimeLeft | None) -> Start | Continue | None:
        """In this order: resume an interrupted trial, promote one, start one, or finish the best."""
        first_job_seconds = self._first_job_seconds()
        paused = [t for t in rungs.trials if t.state is TrialState.PAUSED and (time is None or time.has_room_for(t))]
        numbers = {trial.number for trial in paused}

        def promotion(*, no_new_trials: bool) -> Continue | None:
            for trial in rungs.promotable(no_new_trials=no_new_trials):
                seconds = first_job_seconds if rungs.position(trial).rung < 0 and not no_new_trials else None
                if trial.number in numbers and (seconds is None or trial.training_seconds < seconds):
                    return Continue(trial.number, rungs.next_rung_epoch(trial), until_seconds=seconds)
            return None

        if interrupted := next((trial for trial in paused if trial.is_short_of_target), None):
            seconds = first_job_seconds and interrupted.target_seconds
            return Continue(interrupted.number, interrupted.target_epoch, until_seconds=seconds)
        if promoted := promotion(no_new_trials=False):
            return promoted
        if (time is None or time.has_room_for_a_new_trial(rungs.trials)) and (point := self._suggest(ranking, rungs)):
            first_rung = self.halving.rung_epochs(full_length(point.config))[0]
            return Start(point, first_rung, until_seconds=first_job_seconds if first_rung < math.inf else None)
        if promoted := promotion(no_new_trials=True):
            return promoted
        if not paused or any(trial.state is TrialState.RUNNING for trial in rungs.trials):
            return None
        # The sweep ends with its leader trained in full, and with as many finalists as it is to confirm.
        best = next(trial for trial in ranking.leaderboard if trial.number in numbers)
        if best is ranking.leaderboard[0] or len(ranking.completed) < max(1, ranking.confirm_top):
            return Continue(best.number, best.epochs)
        # A paused trial that already extends the Pareto front is trained in full, so that it can join the front.
        extending = ranking.undominated([*ranking.undominated(ranking.completed), *paused]) if ranking.is_pareto else []
        return next((Continue(t.number, t.epochs) for t in extending if t.state is TrialState.PAUSED), None)

    def _first_job_seconds(self) -> float | None:
        if self.settings.budget.time is None or self.settings.search.early_stopping == "none":
            return None
        return self.policy.first_job_fraction * self.settings.budget.time

    def _divide_time(self, rungs: Rungs, time: TimeLeft) -> tuple[float, list[Trial]]:
        """How many more seconds new trials and promotions may run, and the trials to finish after that, best first."""
        metric, policy = self.metric, self.policy
        durations = {trial.number: seconds for trial in rungs.trials if (seconds := full_seconds(trial)) is not None}
        timed = [trial for trial in rungs.trials if trial.number in durations]
        if not timed:
            return time.for_training, []
        completed = [trial for trial in timed if trial.state is TrialState.COMPLETED]
        to_beat = min(map(metric.trial_loss, completed), default=math.inf)

        def could_win(trial: Trial) -> bool:
            rung, place = rungs.position(trial)
            return (rung >= 0 and place == 0) or metric.trial_loss(trial) < to_beat

        def seconds_to_finish(trial: Trial) -> float:
            return durations[trial.number] - trial.seconds

        unfinished = sorted(
            (trial for trial in timed if trial.state in RESUMABLE),
            key=lambda trial: (not could_win(trial), metric.trial_loss(trial), trial.number),
        )

        # A new trial is pointless once even the quickest could not be trained in full.
        reserve = min(durations.values())
        being_finished = [t for t in unfinished if t.state is TrialState.RUNNING and t.target_epoch == t.epochs]
        if waiting := [trial for trial in unfinished if could_win(trial) and trial not in being_finished]:
            leader = min(waiting, key=metric.trial_loss)
            reserve = max(
                reserve, policy.safety_margin * seconds_to_finish(leader) + leader.seconds / leader.epochs_done
            )
        return time.for_training - min(reserve, policy.finishing_fraction * time.usable), unfinished
