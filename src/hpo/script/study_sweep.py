"""One Optuna study as a sweep. Optuna's own loop runs it, with an objective and callbacks that record each trial."""

import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from hpo.config.settings import MetricSetting
from hpo.core.errors import InputError, Interrupted
from hpo.core.trial import TrialState
from hpo.function.reports import label_of, plain_values
from hpo.function.study import STEP, constraints_of, fields_of
from hpo.script.recorder import POLL_SECONDS, Recorder
from hpo.script.script import Script, refusing
from hpo.script.study_journal import StudyJournal
from hpo.storage.records import Order, OrderKind, SweepState
from hpo.tracking import own_runs

OPTUNA = "Optuna"
_STATES = {OptunaState.COMPLETE: TrialState.COMPLETED, OptunaState.PRUNED: TrialState.STOPPED}
Callback = Callable[[optuna.Study, FrozenTrial], None]


class _Halted(BaseException):
    """Leaves Optuna's loop. A KeyboardInterrupt would have it mark the running trial as failed, for good."""


class StudySweep:
    def __init__(self, script: Script, recorder: Recorder, study: optuna.Study, optimize: Callable[..., None]) -> None:
        """`optimize` is Optuna's own."""
        self.recorder, self.study, self._script, self._optimize = recorder, study, script, optimize
        self.journal = StudyJournal(recorder, study, script.modules)
        self._errors: dict[int, str] = {}
        self._stopped: set[int] = set()
        """The trials that `hpo stop` has named. These two have the ledger's numbers."""
        self._is_halted = False
        self._this_thread = threading.local()
        self._tags_runs = False

    def optimize(
        self,
        func: Callable[[optuna.Trial], Any],
        n_trials: int | None,
        timeout: float | None,
        n_jobs: int,
        callbacks: Iterable[Callback] | None,
        **options: Any,
    ) -> None:
        recorder, journal, callbacks = self.recorder, self.journal, list(callbacks or ())
        with refusing():
            metrics = self._metrics()
        journal.begin_call(func, callbacks, n_trials, self._script.settings.budget.trials)
        seconds = self._script.settings.budget.time or timeout
        recorder.begin(metrics, journal.total_trials, seconds)
        self._is_halted = self.study._stop_flag = False
        try:
            with ExitStack() as stack:
                for trial in journal.restore():
                    self._record_end(self.study, trial)
                self._look_after_own_runs()
                for trial in journal.awaiting_callbacks():
                    self._call_back(callbacks, self.study, trial)
                stack.enter_context(self._watching())
                loop = None
                while journal.trials_left > 0 and self._seconds_left(timeout) > 0:
                    loop = loop or self._loop_for(func, n_jobs, stack)
                    loop(
                        n_trials=None if journal.trials_left == math.inf else journal.trials_left,
                        timeout=None if self._seconds_left(timeout) == math.inf else self._seconds_left(timeout),
                        callbacks=[self._record_end, *([partial(self._call_back, callbacks)] * bool(callbacks))],
                        **options,
                    )
                    journal.call.is_stopped |= self.study._stop_flag
        except (_Halted, KeyboardInterrupt):
            recorder.end(SweepState.INTERRUPTED)
            raise Interrupted from None
        except Exception as error:
            for number, text in self._errors.items():
                recorder.end_trial(number, TrialState.FAILED, text)
            journal.end_call(error)
            recorder.end(SweepState.FAILED, f"The search ended with {type(error).__name__}: {error}")
            raise
        journal.end_call(None)
        recorder.end(SweepState.FINISHED)

    def _metrics(self) -> list[MetricSetting]:
        directions, asked = self.study.directions, self._script.settings.metric
        default = ["value"] if len(directions) == 1 else [f"value_{index}" for index in range(len(directions))]
        names = [metric.name for metric in asked] or self.study.metric_names or default
        modes: list[Any] = ["max" if direction is StudyDirection.MAXIMIZE else "min" for direction in directions]
        if asked and [metric.mode for metric in asked] != modes:
            raise InputError(f"--set metric only names the study's values. Their modes are: {', '.join(modes)}.")
        return list(map(MetricSetting, names, modes))

    def _seconds_left(self, timeout: float | None) -> float:
        own = math.inf if timeout is None or self._script.settings.budget.time else timeout - self.journal.seconds
        return min(own, self.recorder.seconds_left())

    def _loop_for(self, func: Callable[..., Any], n_jobs: int, stack: ExitStack) -> Callable[..., None]:
        """Optuna's loop over this objective: in this process or, where trials are to be spread out, on workers."""
        from hpo.script.objective_workers import started_workers

        with refusing():
            workers = stack.enter_context(started_workers(self._script, self.study, func, n_jobs, self._check_orders))
        if workers is None:
            return partial(self._optimize, self.study, partial(self._run_trial, func), n_jobs=n_jobs)

        def optimize_in_a_thread(**options: Any) -> None:
            """After Ctrl-C, Optuna would wait for the running trials before this thread heard of it."""
            with ThreadPoolExecutor(1) as thread:
                objective = partial(self._run_trial, workers.run)
                try:
                    thread.submit(self._optimize, self.study, objective, n_jobs=workers.count, **options).result()
                except KeyboardInterrupt:
                    self._is_halted = True
                    raise

        return optimize_in_a_thread

    def _run_trial(self, func: Callable[..., Any], trial: optuna.Trial) -> Any:
        number = self._this_thread.number = self.journal.start_trial(trial)
        try:
            self._check_orders()
            value = func(trial)
            self._check_orders()
        except KeyboardInterrupt:
            raise _Halted from None
        except Exception as error:
            self._errors[number] = "".join(traceback.format_exception(error))
            raise
        finally:
            self._this_thread.number = None
        return value

    def _running_trial(self) -> int | None:
        """The ledger's number for the trial that this thread runs."""
        return getattr(self._this_thread, "number", None)

    def _check_orders(self) -> None:
        if self._is_halted:
            raise _Halted
        if self._running_trial() in self._stopped:
            raise optuna.TrialPruned("It was stopped with `hpo stop`.")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Follows each value that is drawn or reported, and has a thread write them and take the orders."""
        suggest, report, has_ended = optuna.Trial._suggest, optuna.Trial.report, threading.Event()

        def suggest_and_record(trial: optuna.Trial, name: str, distribution: Any) -> Any:
            value = suggest(trial, name, distribution)
            if trial.study is self.study and (number := self.journal.number_of(trial.number)) is not None:
                with self.recorder.transaction():
                    self._note_values(number, trial._cached_frozen_trial)
                    self.journal.save_draws(trial)
                self._check_orders()
            return value

        def report_and_record(trial: optuna.Trial, value: float, step: int) -> None:
            report(trial, value, step)
            if trial.study is self.study and (number := self.journal.number_of(trial.number)) is not None:
                self.recorder.note_report(number, {STEP: step, self.recorder.sweep.metric.name: float(value)})
                self._check_orders()

        def poll() -> None:
            while not has_ended.wait(POLL_SECONDS):
                self.recorder.poll(self._carry_out)

        self.recorder.poll(self._carry_out)
        (thread := threading.Thread(target=poll, name="hpo-orders", daemon=True)).start()
        try:
            with patch.multiple(optuna.Trial, _suggest=suggest_and_record, report=report_and_record):
                yield
        finally:
            has_ended.set()
            thread.join()

    def _carry_out(self, order: Order) -> None:
        if order.kind is OrderKind.STOP_SWEEP:
            self._is_halted = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif order.kind is OrderKind.STOP_TRIAL and order.trial is not None:
            self._stopped.add(order.trial)
        else:
            drawn = [trial.distributions for trial in self.study.get_trials(deepcopy=False)]
            choices = {
                (name, label_of(choice)): choice
                for distributions in drawn
                for name, distribution in distributions.items()
                if isinstance(distribution, CategoricalDistribution)
                for choice in distribution.choices
            }
            self.journal.add_trial({name: choices.get((name, value), value) for name, value in order.params.items()})

    def _note_values(self, number: int, trial: FrozenTrial, **notes: Any) -> None:
        domains = {name: fields_of(distribution) for name, distribution in trial.distributions.items()}
        self.recorder.note_values(number, trial.params, domains, **notes)

    def _record_end(self, study: optuna.Study, trial: FrozenTrial) -> None:
        recorder, number = self.recorder, self.journal.number_of(trial.number)
        assert number is not None
        with recorder.transaction():
            constraints = constraints_of(trial)
            self._note_values(number, trial, user_attrs=plain_values(trial.user_attrs), constraints=constraints)
            if trial.state is OptunaState.COMPLETE:
                names = [objective.name for objective in recorder.sweep.objectives]
                recorder.note_report(number, dict(zip(names, trial.values, strict=True)))
            error = self._errors.pop(number, "The objective returned NaN, or no number for each direction.")
            state = _STATES.get(trial.state, TrialState.FAILED)
            recorder.end_trial(number, state, error if state is TrialState.FAILED else None)
            self.journal.end_trial(trial)

    def _call_back(self, callbacks: list[Callback], study: optuna.Study, trial: FrozenTrial) -> None:
        was_in_loop, self.study._thread_local.in_optimize_loop = self.study._thread_local.in_optimize_loop, True
        try:  # Outside its loop, Optuna refuses `study.stop()`.
            for callback in callbacks:
                callback(self.study, trial)
        finally:
            self.study._thread_local.in_optimize_loop = was_in_loop
        self.journal.end_callbacks(trial)

    def _look_after_own_runs(self) -> None:
        if self._tags_runs or "mlflow" not in sys.modules:
            return
        self._tags_runs, sweep_id = True, self.recorder.sweep.uuid
        own_runs.tag_runs(lambda: None if (number := self._running_trial()) is None else (sweep_id, number))
        if self.journal.was_interrupted:
            finished = {trial.number for trial in self.recorder.trials if trial.state is not TrialState.PAUSED}
            if deleted := own_runs.delete_runs_of_unfinished_trials(sweep_id, finished):
                self.recorder.reporter.note(
                    f"An interrupted trial starts again, so its {deleted} run(s) in MLflow are marked as deleted."
                )
