"""Writes the trials of a script's search to a ledger, in the form that the report, MLflow and `status` read."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo.config.secrets import redact
from hpo.config.settings import MetricSetting, Settings
from hpo.core.errors import InputError
from hpo.core.formatting import abridged
from hpo.core.task import TaskRecord
from hpo.core.trial import BROKEN, RESUMABLE, Result, SavedFile, Suggestions, Trial, TrialState
from hpo.function.reports import (
    LONGEST_ERROR,
    BadMetricsError,
    NotFiniteError,
    flatten,
    label_of,
    read_metrics,
    unwrapped_value,
)
from hpo.storage.checkpoints import set_trials_aside
from hpo.storage.folder import LEDGER, keep_copies
from hpo.storage.ledger import Ledger
from hpo.storage.records import Order, OrderKind, SweepRecord, SweepState
from hpo.sweep.checkpoint_manager import CheckpointManager
from hpo.sweep.plan import library_versions
from hpo.sweep.reporter import ProgressReporter
from hpo.user_code.source_code import CODE, SourceCode

POLL_SECONDS = 0.25
_FRACTION_OF_TIME = 0.02
"""The most of the time that writing the curves of running trials may take."""
_UNNAMED_METRIC = "The script names no metric, so hpo ranks its trials by the lowest {}. `--set metric=` names one."


def require_same_search(ledger: Ledger, task: TaskRecord, settings: Settings, code: SourceCode) -> bool:
    """Raises if the ledger has the scores of another search. Returns whether it is one with an accepted edit."""
    if not any(trial.history for trial in ledger.trials):
        return False
    before, name = ledger.sweep.task, ledger.folder.name
    if before.fingerprint != task.fingerprint:
        raise InputError(
            f"The sweep '{name}' is that of {before.description}. Start a new one with --set name=NEW_NAME."
        )
    if before.code_digest == code.digest:
        return False
    version, copy = f"v{code.digest[:8]}", ledger.folder / CODE / str(before.code_digest)
    if settings.accept_code != version:
        raise InputError(
            f"The code in {', '.join(code.differences(SourceCode.stored(copy)))} has changed since it produced the "
            f"scores of sweep '{name}'. To search anew, add --set name=NEW_NAME. To keep those trials and go on with "
            f"this code, add --set accept_code={version}. The earlier code is in {copy}."
        )
    return True


class Recorder:
    """Changes to trials are gathered in memory, and `write` stores them together. Any thread may call any method.

    As in Optuna and Tune, the value that counts is a trial's last, so all its other results are intermediate ones.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        task: TaskRecord,
        code: SourceCode,
        library: str,
        tracking_uri: str | None,
        reporter: ProgressReporter,
    ) -> None:
        self.folder, self.reporter, self.ledger = folder, reporter, Ledger(folder)
        self.is_edited = require_same_search(self.ledger, task, settings, code)
        if not self._can_continue(task, library):
            (folder / LEDGER).unlink(missing_ok=True)
            set_trials_aside(folder)
            self.ledger = Ledger(folder)
        keep_copies(folder, code.files_to_keep())
        tracking = settings.tracking.model_copy(update={"uri": tracking_uri and redact(tracking_uri)})
        self._asked, task = settings, replace(task, details={"library": library})
        settings = settings.model_copy(update={"tracking": tracking, "metric": (MetricSetting("value", "min"),)})
        if self.ledger.exists:
            before = self.ledger.sweep
            settings = settings.model_copy(update={"metric": before.settings.metric})
            task = replace(task, details=before.task.details, warnings=before.task.warnings)
            self._sweep = replace(before, settings=settings, task=task)
        else:
            self._sweep = SweepRecord(uuid.uuid4().hex, settings, {}, {}, task, library_versions(), time.time())
        self.saved = self.ledger.attachments() if self.ledger.exists else {}
        """What the library stored in earlier runs."""
        self.trials = [replace(t, state=TrialState.PAUSED) if t.state in RESUMABLE else t for t in self.ledger.trials]
        self.lock = threading.RLock()
        self.has_metric, self.is_closed = threading.Event(), threading.Event()
        self._unwritten = {trial.number for trial in self.trials if trial.state is TrialState.PAUSED}
        self._attachments: dict[str, bytes] = {}
        self._reported_at: dict[int, float] = {}
        self._divergences: dict[int, str] = {}
        """Why a trial's latest report was not recorded, if its metric was not finite."""
        self._counted_at: float | None = None
        self._next_poll_at = self._next_write_at = 0.0
        reporter.note(f"Sweep '{folder.name}' in {folder}")
        self.write()
        for number, order in self.ledger.orders().items():  # One to stop the sweep was meant for an earlier run.
            if order.kind is OrderKind.STOP_SWEEP and not order.done:
                self.ledger.write(sweep=self._sweep, order=(number, replace(order, done=True)))

    @property
    def sweep(self) -> SweepRecord:
        return self._sweep

    def _can_continue(self, task: TaskRecord, library: str) -> bool:
        """A search that has no score yet starts anew if all of it failed, or if the script has changed."""
        if not self.ledger.exists:
            return False
        before, trials = self.ledger.sweep.task, self.ledger.trials
        if any(trial.history for trial in trials):
            if before.details["library"] != library:
                raise InputError(f"'{self.folder.name}' is no search with {library}. Add --set name=NEW_NAME.")
            return True
        is_same = (before.fingerprint, before.code_digest) == (task.fingerprint, task.code_digest)
        return is_same and before.details["library"] == library and not all(t.state in BROKEN for t in trials)

    def begin(self, metrics: Sequence[MetricSetting], trials: int | None, seconds: float | None) -> None:
        """Starts the clock. `metrics` is empty if the script has not named any."""
        with self.lock:
            budget = self._asked.budget.model_copy(update={"trials": trials or None, "time": seconds or None})
            self._change(state=SweepState.RUNNING, error=None)
            self._change(settings=self._sweep.settings.model_copy(update={"budget": budget}))
            if self._asked.metric or metrics:
                self.set_metrics(self._asked.metric or metrics)
            elif any(trial.history for trial in self.trials) and not self._sweep.task.warnings:
                self.has_metric.set()
            self._counted_at = time.monotonic()
            self.write()

    def end(self, state: SweepState, error: str | None = None) -> None:
        with self.lock:
            for trial in self.trials:
                if trial.state is TrialState.RUNNING:
                    self.update(trial.number, state=TrialState.PAUSED)
            self._change(state=state, error=error and redact(error))
            self.write()
            self._counted_at = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If Ctrl-C cuts the block short, all that is not written yet is dropped, as a kill would have it."""
        with self.lock:
            try:
                yield
            except KeyboardInterrupt:
                self.ledger.refresh()
                self.trials, self._unwritten, self._attachments = list(self.ledger.trials), set(), {}
                raise

    def compare_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Warns of those that differ from the ones with which the sweep began. The values are JSON scalars."""
        began_with = self._sweep.task.details.get("inputs") if any(trial.history for trial in self.trials) else None
        if began_with is None:
            self._change(task=replace(self._sweep.task, details={**self._sweep.task.details, "inputs": inputs}))
        elif differing := [name for name, value in inputs.items() if began_with.get(name, value) != value]:
            self.reporter.warn(
                f"The script has other values for {', '.join(differing)} than when sweep '{self.folder.name}' began. "
                "That sweep's trials are kept all the same. To search anew, add --set name=NEW_NAME."
            )

    def close(self) -> None:
        """No more is to come."""
        if self._sweep.state is SweepState.RUNNING:
            self.end(SweepState.INTERRUPTED)
        self.is_closed.set()

    def set_metrics(self, metrics: Sequence[MetricSetting]) -> None:
        with self.lock:
            self._rank_by(metrics, warnings=())
            self.has_metric.set()

    def _rank_by(self, metrics: Sequence[MetricSetting], warnings: Sequence[str]) -> None:
        is_new = [each.name for each in metrics] != [each.name for each in self._sweep.objectives]
        self._change(settings=self._sweep.settings.model_copy(update={"metric": tuple(metrics)}))
        self._change(task=replace(self._sweep.task, warnings=warnings))
        for trial in self.trials if is_new else ():
            kept = [r for r in trial.history if all(type(r.metrics.get(m.name)) in (int, float) for m in metrics)]
            self.update(trial.number, history=_ending_in_a_value(kept) if trial.done else tuple(kept))

    def start_trial(self, number: int, *, results_kept: int = 0, state: TrialState = TrialState.RUNNING) -> None:
        """Adds the next trial, or starts one again after its first `results_kept` results."""
        with self.lock:
            if number == len(self.trials):
                self.trials.append(Trial(number, {}, {}, 0, created_at=time.time(), suggestions=Suggestions()))
            history = self.trials[number].history[:results_kept]
            self.update(number, state=state, history=history, error=None, code_digest=self._sweep.task.code_digest)
            self._reported_at[number] = time.time()

    def update(self, number: int, **changes: Any) -> None:
        with self.lock:
            self.trials[number] = replace(self.trials[number], **changes)
            self._unwritten.add(number)

    def note_values(self, number: int, params: Mapping[str, Any], domains: Mapping[str, Any], **notes: Any) -> None:
        """`domains` has those of the searched parameters. The arguments are the fields of `Suggestions`."""
        labels = {name: label_of(value) for name, value in params.items()}
        self.update(number, params=labels, config=labels, suggestions=Suggestions(labels, domains, **notes))

    def note_report(self, number: int, reported: Mapping[str, Any], seconds: float | None = None) -> None:
        """A report without a finite value for each metric is left out."""
        with self.lock:
            if not self.has_metric.is_set() and not self._sweep.task.warnings:
                numbers = (name for name, value in flatten(reported) if type(unwrapped_value(value)) in (int, float))
                if name := next(numbers, None):
                    self._rank_by([MetricSetting(name, "min")], warnings=(_UNNAMED_METRIC.format(name),))
            try:
                metrics = read_metrics(reported, self._sweep.objectives, "")
            except NotFiniteError as error:
                self._divergences[number] = f"{error}."
                return
            except BadMetricsError:
                return
            self._divergences.pop(number, None)
            history, now = self.trials[number].history, time.time()
            seconds = now - self._reported_at.get(number, now) if seconds is None else seconds
            self._reported_at[number] = now
            self.update(number, history=(*history, Result(len(history) + 1, metrics, seconds, now, intermediate=True)))

    def end_trial(self, number: int, state: TrialState, error: str | None = None) -> None:
        with self.lock:
            history, divergence = self.trials[number].history, self._divergences.pop(number, None)
            if state is TrialState.COMPLETED and divergence:
                self.update(number, state=TrialState.DIVERGED, error=divergence)
            elif state is TrialState.COMPLETED:
                self.update(number, state=state, done=True, history=_ending_in_a_value(history))
            else:
                self.update(number, state=state, error=error and redact(abridged(error, LONGEST_ERROR)))

    def attach(self, name: str, content: bytes) -> None:
        with self.lock:
            self._attachments[name] = content

    def write(self, order: tuple[int, Order] | None = None) -> None:
        with self.lock:
            began = time.monotonic()
            if self._counted_at is not None:
                self._change(seconds=self._sweep.seconds + began - self._counted_at)
                self._counted_at = began
            trials = [self.trials[number] for number in sorted(self._unwritten)]
            self._sweep = self._sweep.with_domains_of(trials)
            self.ledger.write(*trials, sweep=self._sweep, order=order, attachments=self._attachments)
            self._unwritten, self._attachments = set(), {}
            self._next_write_at = began + (time.monotonic() - began) / _FRACTION_OF_TIME

    def poll(self, carry_out: Callable[[Order], int | None]) -> None:
        """Writes what is new, and passes on the orders of `hpo stop` and `hpo add`. Cheap enough for every step.

        `carry_out` returns the number of a trial that it has added, if that is known, or raises an InputError.
        """
        if time.monotonic() < self._next_poll_at:
            return
        self._next_poll_at = time.monotonic() + POLL_SECONDS
        with self.lock:
            for number, order in self.ledger.orders().items():
                if not order.done:
                    try:
                        added = carry_out(order)
                        order = order if added is None else replace(order, trial=added)
                    except InputError as error:
                        order = replace(order, refusal=str(error))
                    self.write((number, replace(order, done=True)))
            if self._unwritten and time.monotonic() >= self._next_write_at:
                self.write()

    def note_run_ids(self, run_ids: dict[int | None, str]) -> None:
        """Those of MLflow's runs, by trial number. The sweep's own is under None."""
        with self.lock:
            for number, run_id in run_ids.items():
                if number is None:
                    self._change(mlflow_run_id=run_id)
                else:
                    self.update(number, mlflow_run_id=run_id)
            if run_ids:
                self.write()

    def keep_best_checkpoints(self, checkpoints: Mapping[int, tuple[int, Callable[[str], object]]]) -> None:
        """Copies those of the best trials. Each has the number of its result, and a function that copies it."""
        with self.lock:
            ranking = self._sweep.rank(self.trials)
            for trial in ranking.best_to_keep(self._sweep.settings.keep_checkpoints):
                if trial.number in checkpoints and not self.ledger.checkpoints.best_weights(trial, verify=False):
                    position, copy_to = checkpoints[trial.number]
                    index = min(max(position, 1), len(trial.history)) - 1
                    saved = SavedFile(f"checkpoint-{index + 1:04d}")
                    copy_to(str(self.ledger.checkpoints.path(trial.number, saved.name)))
                    history = [replace(r, weights=saved if i == index else None) for i, r in enumerate(trial.history)]
                    with_digest = self.ledger.checkpoints.add_digests(replace(trial, history=tuple(history)))
                    self.update(trial.number, history=with_digest.history)
            self.write()
            CheckpointManager(self.ledger, self.reporter.warn).trim(self.ledger.checkpoints.trials_on_disk())

    def seconds_left(self) -> float:
        """Of the time that `--time` has given."""
        return (self._asked.budget.time or math.inf) - self._sweep.seconds

    def _change(self, **changes: Any) -> None:
        self._sweep = replace(self._sweep, **changes)


def _ending_in_a_value(history: Sequence[Result]) -> tuple[Result, ...]:
    return (*history[:-1], *(replace(result, intermediate=False) for result in history[-1:]))
