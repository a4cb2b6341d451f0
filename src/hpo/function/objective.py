"""One call of a user's Optuna objective. Its `trial` is a real one, whose storage passes everything on to the sweep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import InMemoryStorage

from hpo.core.job import JobResult, JobStatus, Progress
from hpo.core.trial import Suggestions
from hpo.function.call import FunctionCall
from hpo.function.reports import BadMetricsError, label_of, plain_values, unwrapped_value
from hpo.function.study import STEP, SharingStorage, SweepStudy, constraints_of, fields_of


class ObjectiveCall(FunctionCall):
    """Each value is durable before the objective gets it, so a trial that is killed runs again with the same ones."""

    _reports_are_intermediate = True

    def __init__(self, study: SweepStudy, *arguments: Any) -> None:
        """The `arguments` are those of a `FunctionCall`."""
        super().__init__(*arguments)
        self._drawn = self._sent_suggestions = Suggestions()
        self._trial = study.ask(self._job, self._checkpoints, _WatchedStorage(self._note_value, self._note_report))
        self._trial.__class__, self._trial.study.__class__ = _AnyChoicesTrial, _UnstoppableStudy

    def run_objective(self, objective: Callable[..., Any]) -> JobResult:
        result = self.run(lambda: objective(self._trial))
        if getattr(self._trial.study, "was_told_to_stop", False):
            return replace(result, warning="study.stop() does not end a sweep. Set `budget.target`, or use `hpo stop`.")
        if result.status is JobStatus.DONE and (unused := self._job.params.keys() - self._drawn.params.keys()):
            names = ", ".join(sorted(unused))
            return replace(
                result, warning=f"Trial {self._job.trial} was given {names}, which the objective did not ask for."
            )
        return result

    def _call(self, function: Callable[[], Any]) -> None:
        try:
            returned = unwrapped_value(function())
        except optuna.TrialPruned:
            with self._lock:
                self._result = self._result or JobResult(JobStatus.PRUNED)
            return
        values = returned if isinstance(returned, list) else [returned]
        names = [objective.name for objective in self._job.objectives]
        if len(values) != len(names):
            raise BadMetricsError(
                f"{self._name} returned {len(values)} value(s), and `metric` lists {len(names)}. List one metric for "
                "each value, in the same order."
            )
        with self._lock:
            if self._result is None:
                self._record(dict(zip(names, values, strict=True)), None, done=True)
                self._result = JobResult(JobStatus.DONE)

    def _note_value(self, name: str, value: Any, distribution: BaseDistribution) -> None:
        with self._lock:
            domains = {**self._drawn.domains, name: fields_of(distribution)}
            self._drawn = Suggestions({**self._drawn.params, name: value}, domains)
            if self._result is None:
                self._send()

    def _note_report(self, step: int, value: float) -> None:
        if math.isfinite(value):  # Only the pruner minds any other, since the trial may yet return a good value.
            self.report({STEP: step, self._job.objectives[0].name: value}, None)

    def _suggestions(self) -> Suggestions:
        constraints = constraints_of(self._trial)
        return replace(self._drawn, user_attrs=plain_values(self._trial.user_attrs), constraints=constraints)

    def _has_unsent(self) -> bool:
        return super()._has_unsent() or self._suggestions() != self._sent_suggestions

    def _progress(self, *, done: bool) -> Progress:
        self._sent_suggestions = self._suggestions()
        return replace(super()._progress(done=done), suggestions=self._sent_suggestions)


class _WatchedStorage(SharingStorage):
    def __init__(self, on_value: Callable[[str, Any, BaseDistribution], None], on_report: Callable[[int, float], None]):
        super().__init__()
        self._on_value, self._on_report = on_value, on_report

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trial, as Lightning and scikit-learn make, is cut off from the sweep as it is in Optuna."""
        state = {name: value for name, value in self.__getstate__().items() if name not in ("_on_value", "_on_report")}
        return InMemoryStorage, (), state

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        super().set_trial_param(trial_id, param_name, param_value_internal, distribution)
        self._on_value(param_name, unwrapped_value(distribution.to_external_repr(param_value_internal)), distribution)

    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        super().set_trial_intermediate_value(trial_id, step, intermediate_value)
        self._on_report(step, intermediate_value)


class _AnyChoicesTrial(optuna.Trial):
    """Objectives choose among tuples, classes and functions too. The study then draws their names."""

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        choices = list(choices)
        labels = list(map(label_of, choices))
        if len(set(map(repr, labels))) < len(set(map(repr, choices))):
            labels = [f"{index}: {label}" for index, label in enumerate(labels)]
        return choices[labels.index(super().suggest_categorical(name, labels))]


class _UnstoppableStudy(optuna.Study):
    was_told_to_stop = False

    def stop(self) -> None:
        """Optuna's own raises outside `optimize`, which would lose the trial's value."""
        self.was_told_to_stop = True
