"""Takes over Tune. `Tuner.fit` and `tune.run` both end in a controller, in whose place a recording one runs."""

import sys
from contextlib import ExitStack, suppress
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray.air.constants import TIME_THIS_ITER_S, TRAINING_ITERATION
from ray.tune.analysis import ExperimentAnalysis
from ray.tune.execution.placement_groups import resource_dict_to_pg_factory
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.result import AUTO_RESULT_KEYS, DEFAULT_METRIC
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.basic_variant import _TrialIterator

from hpo.config.nesting import nested_config
from hpo.config.settings import MetricSetting
from hpo.core.errors import InputError, Interrupted
from hpo.core.hashing import digest
from hpo.core.trial import TrialState
from hpo.engine.compat import actors_started_with, autoscaler_status, error_of
from hpo.engine.crashes import without_colours
from hpo.engine.trainables import RESUMES, as_script_trainable, store_logs, work_in
from hpo.function.reports import flatten
from hpo.script import tune_journal
from hpo.script.script import Refused, Script
from hpo.script.tune_domains import Domains
from hpo.storage.folder import files_folder
from hpo.storage.records import Order, OrderKind, SweepState

_TUNE = "Tune"
_TUNES_OWN = {*AUTO_RESULT_KEYS, "done", "experiment_tag", "should_checkpoint", "trial_id"}


def take_over(script: Script, cleanup: ExitStack) -> None:
    launcher: Any = import_module("ray.tune.tune")
    set_properties, get_best_trial = launcher.scheduler_set_search_props, ExperimentAnalysis.get_best_trial
    latest: RecordingController | None = None
    mode = None

    def note_mode(setter: Any, metric: Any, given_mode: Any, **spec: Any) -> Any:
        """The controller is told the script's metric, but not its mode."""
        nonlocal mode
        mode = given_mode
        return set_properties(setter, metric, given_mode, **spec)

    def create_controller(**options: Any) -> TuneController:
        nonlocal latest
        if not script.begin_search():
            return TuneController(**options)
        latest = RecordingController(script, mode, **options)
        return latest

    @wraps(get_best_trial)
    def note_metric(analysis: ExperimentAnalysis, metric: Any = None, mode: Any = None, *rest: Any, **more: Any) -> Any:
        """Many scripts name their metric only when they ask for the best trial."""
        best = get_best_trial(analysis, metric, mode, *rest, **more)
        if latest is not None and analysis.trials is latest.get_trials():
            latest.name_metric(metric or analysis.default_metric, mode or analysis.default_mode)
        return best

    launcher.scheduler_set_search_props, launcher.TuneController = note_mode, create_controller
    ExperimentAnalysis.get_best_trial = note_metric  # type: ignore[assignment, method-assign]


class RecordingController(TuneController):
    """Tune's own controller, which after each step writes the trials that have changed to the ledger.

    A trial is saved only at the points from which it can go on: its start, a checkpoint that it can load, and its end.
    """

    def __init__(self, script: Script, mode: str | None, **options: Any) -> None:
        self._hpo = own = _Recording(script, mode)
        if own.recorder.saved:
            tune_journal.return_to_experiment(options["storage"], own.recorder.saved)
            options["resume_config"] = None
        own.stack.enter_context(actors_started_with(script.variables_for_workers()))
        super().__init__(**options)
        actor_class, folder = self._class_cache.get, str(Path.cwd())
        self._class_cache.get = cache(lambda kind: actor_class(as_script_trainable(kind, folder)))  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_hpo"}

    def setup_experiments(self, experiments: list[Any], total_num_samples: int) -> None:
        """Tune calls this once its searcher has the space, and before the first step."""
        super().setup_experiments(experiments, total_num_samples)
        own, recorder = self._hpo, self._hpo.recorder
        if own.script.settings.budget.trials:
            raise Refused(InputError("--set budget.trials is for Optuna. In a Tune script, set num_samples."))
        own.spec = experiments[0].spec
        own.domains.read_space(own.spec["config"])
        recorder.compare_inputs({"the trainable": digest(own.spec["run"]), **own.domains.digests})
        limit = total_num_samples if total_num_samples < sys.maxsize else None
        recorder.begin(self._named_metrics(), limit, own.script.settings.budget.time)
        if recorder.saved:
            tune_journal.restore(self, recorder, own.script.modules)
        else:
            recorder.attach(*tune_journal.experiment_of(self._storage))
        for trial in self._trials:
            self._record(trial)
        self._save()

    def add_trial(self, trial: Any) -> None:
        own, recorder = self._hpo, self._hpo.recorder
        number = own.numbers[trial] = len(own.numbers)
        own.unfinished[trial] = None
        work_in(trial, files_folder(recorder.folder, number))
        asked = own.script.settings.resources
        amounts = {"cpu": asked.cpus_per_trial, "gpu": asked.gpus_per_trial}
        if overridden := {kind: amount for kind, amount in amounts.items() if amount != "auto"}:
            trial.create_placement_group_factory()
            request = trial.placement_group_factory.required_resources
            request = {"cpu": request.get("CPU", 1), "gpu": request.get("GPU", 0)} | overridden
            trial._default_placement_group_factory = resource_dict_to_pg_factory(request)
            trial._setup_default_resource = False
        super().add_trial(trial)
        if number == 0 and own.script.address is None and not trial.is_finished():
            _require_resources(trial)
        if number >= len(recorder.trials):
            recorder.start_trial(number, state=TrialState.PAUSED)
            if trial.has_reported_at_least_once:  # It comes from an experiment that the script has restored.
                self._note_result(trial, trial.last_result)
        elif not trial.is_finished():
            kept = trial.last_result.get(TRAINING_ITERATION, 0)
            recorder.start_trial(number, results_kept=kept, state=TrialState.PAUSED)

    def _update_trial_queue(self, blocking: bool = False, timeout: int = 600) -> bool:
        limit = self._hpo.script.settings.resources.max_concurrent
        if limit is not None and len(self._pending_trials | self._running_trials) >= limit:
            return False
        return super()._update_trial_queue(blocking, timeout)

    def _process_trial_result(self, trial: TuneTrial, result: dict[str, Any]) -> Any:
        if result.pop(RESUMES, False):
            self._hpo.resuming.add(trial)
        before = trial.run_metadata.last_result
        decision = super()._process_trial_result(trial, result)
        if trial.run_metadata.last_result is not before:
            self._note_result(trial, result)
        return decision

    def step(self) -> None:
        recorder = self._hpo.recorder
        try:
            super().step()
        except Exception as error:
            self._hpo.error = f"The search ended with {type(error).__name__}: {str(error).strip()[-1000:]}"
            raise
        if self._should_stop_experiment and recorder.seconds_left() <= 0:
            return  # The trials that this has cut off go on in a run with more time.
        if [trial for trial in list(self._hpo.unfinished) if self._record(trial)] or self.is_finished():
            self._save()
        recorder.poll(self._carry_out)
        if self._hpo.is_halted:
            self.cleanup()
            raise Interrupted
        if recorder.seconds_left() <= 0:
            self.request_stop_experiment()

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        """Tune's periodic snapshot is left out. It would put results that are to be repeated in the trials' logs."""
        if force and self.is_finished():
            super().checkpoint(force, wait)
        elif force:
            self.save_to_dir()
            tune_journal.store_snapshot(self)

    def cleanup(self) -> None:
        """From here on Tune marks the running trials as terminated, which is not recorded."""
        own = self._hpo
        state = (
            SweepState.FAILED if own.error else SweepState.FINISHED if self.is_finished() else SweepState.INTERRUPTED
        )
        try:
            super().cleanup()
        finally:
            own.stack.close()
            own.recorder.end(state, own.error)
            own.script.end_search()
        self._keep_checkpoints()
        for folder in (files_folder(own.recorder.folder, number) for number in own.numbers.values()):
            with suppress(OSError):  # Only an empty folder is removed.
                folder.rmdir()

    def name_metric(self, name: str | None, mode: Any) -> None:
        recorder = self._hpo.recorder
        if name and mode and not recorder.has_metric.is_set() and not recorder.is_closed.is_set():
            recorder.set_metrics([MetricSetting(name, mode)])
            self._keep_checkpoints()

    def _named_metrics(self) -> list[MetricSetting]:
        """The script's own metric, or else that of its searcher or its scheduler."""
        searcher = self._search_alg
        while hasattr(searcher, "searcher"):
            searcher = searcher.searcher
        named: list[tuple[Any, Any]] = [(self._metric or DEFAULT_METRIC, self._hpo.mode)]
        named += [
            (getattr(each, "_metric", None), getattr(each, "_mode", None)) for each in (searcher, self._scheduler_alg)
        ]
        none: tuple[Any, Any] = [], []
        names, modes = next(filter(all, named), none)
        return [MetricSetting(names, modes)] if isinstance(names, str) else list(map(MetricSetting, names, modes))

    def _note_result(self, trial: TuneTrial, result: dict[str, Any]) -> None:
        own = self._hpo
        metrics = {objective.name for objective in own.recorder.sweep.objectives}
        reported = {name: value for name, value in result.items() if name not in _TUNES_OWN - metrics}
        own.recorder.note_report(own.numbers[trial], reported, result.get(TIME_THIS_ITER_S, 0.0))

    def _record(self, trial: TuneTrial) -> bool:
        """Notes the trial if it has come to a point from which it can go on. Returns whether it has."""
        own, recorder, number = self._hpo, self._hpo.recorder, self._hpo.numbers[trial]
        checkpoint = trial.checkpoint.path if trial.checkpoint and trial in own.resuming else None
        point = trial.status, checkpoint, trial.num_failures, trial.experiment_tag
        if own.unfinished.get(trial, point) == point:
            return False
        own.unfinished[trial] = point
        if trial.is_finished():
            del own.unfinished[trial]
            if recorder.trials[number].state not in (TrialState.RUNNING, TrialState.PAUSED):
                return False  # An earlier run has ended it.
        params = dict(flatten(trial.config))
        recorder.note_values(number, params, own.domains.of(params))
        if trial.status == TuneTrial.ERROR:
            recorder.end_trial(number, TrialState.FAILED, without_colours(error_of(trial)) or "The trial failed.")
        elif trial.status == TuneTrial.TERMINATED:
            is_stopped = number in own.stopped or not trial.has_reported_at_least_once
            recorder.end_trial(number, TrialState.STOPPED if is_stopped else TrialState.COMPLETED)
        else:
            recorder.update(
                number, state=TrialState.RUNNING if trial.status == TuneTrial.RUNNING else TrialState.PAUSED
            )
        if trial.relative_logdir and Path(trial.local_path).is_dir():
            store_logs(trial)
        recorder.attach(*tune_journal.state_of(trial, number))
        return True

    def _save(self) -> None:
        with self._hpo.recorder.lock:
            self._hpo.recorder.attach(*tune_journal.search_state_of(self))
            self._hpo.recorder.write()

    def _keep_checkpoints(self) -> None:
        saved = {number: trial.latest_checkpoint_result for trial, number in self._hpo.numbers.items()}
        with suppress(FileNotFoundError):  # The script or its user has deleted Tune's folder.
            self._hpo.recorder.keep_best_checkpoints(
                {
                    number: (result.metrics.get(TRAINING_ITERATION, 1), result.checkpoint.to_directory)
                    for number, result in saved.items()
                    if result and result.checkpoint
                }
            )

    def _carry_out(self, order: Order) -> int | None:
        own = self._hpo
        if order.kind is OrderKind.STOP_SWEEP:
            own.is_halted = True
            return None
        if order.kind is OrderKind.STOP_TRIAL:
            trial = list(own.numbers)[order.trial or 0]
            own.stopped.add(own.numbers[trial])
            self.stop_trial(trial)
        elif not isinstance(self._search_alg, BasicVariantGenerator):
            raise InputError("The script's searcher takes no trial that it has not suggested itself.")
        else:
            point = nested_config(order.params, {name: tuple(name.split("/")) for name in order.params})
            trials = _TrialIterator(f"added{len(own.numbers)}_", 1, own.spec, points_to_evaluate=[point])
            try:
                trial = next(trials)
            except (AssertionError, ValueError) as error:
                raise InputError(f"Tune refuses these values: {error}") from None
            self.add_trial(trial)
            own.recorder.update(own.numbers[trial], added=True)
        self._record(trial)
        self._save()
        return own.numbers[trial]


class _Recording:
    """All that the controller has beyond Tune's own, which pickles its attributes."""

    def __init__(self, script: Script, mode: str | None) -> None:
        self.script, self.mode, self.recorder = script, mode, script.new_sweep(_TUNE)
        self.numbers: dict[TuneTrial, int] = {}
        self.unfinished: dict[TuneTrial, tuple[Any, ...] | None] = {}
        """The point at which each was last saved."""
        self.resuming: set[TuneTrial] = set()
        """The trials that can go on from a checkpoint."""
        self.stopped: set[int] = set()
        self.domains, self.stack = Domains(), ExitStack()
        self.spec: dict[str, Any] = {}
        self.error: str | None = None
        self.is_halted = False


def _require_resources(trial: Any) -> None:
    """Tune would wait for them for ever. Only an autoscaler could bring more, and a private Ray has none."""
    available = ray.cluster_resources()
    for kind, amount in trial.placement_group_factory.required_resources.items():
        if amount > available.get(kind, 0) and not autoscaler_status().is_present:
            key = {"CPU": "cpus", "GPU": "gpus"}.get(kind)
            remedy = f"Lower it in the script{f', or with --set resources.{key}_per_trial=N' if key else ''}."
            message = f"Each trial asks for {amount:g} {kind}, and there is only {available.get(kind, 0):g}. {remedy}"
            raise Refused(InputError(message))
