"""Saves all that an Optuna search needs in order to go on in another run, and puts it back.

That is the trials, the sampler and the pruner, the global random generators, and the variables that the objective and
the callbacks change. A continued search therefore draws and computes what an uninterrupted one would have.
"""

import copy
import json
import math
import pickle
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import optuna
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from hpo.function.reports import plain_values
from hpo.script.generators import generator_states, restore_generators
from hpo.script.recorder import Recorder
from hpo.user_code.captured_state import CapturedState


@dataclass
class Call:
    """One call of `study.optimize`."""

    n_trials: int | None
    added: int = 0
    """The trials of `hpo add`, which come on top."""
    ended: int = 0
    seconds: float = 0.0
    is_stopped: bool = False
    awaiting_callbacks: list[int] = field(default_factory=list)
    """By the study's numbers."""


class _SavedTrial(NamedTuple):
    number: int | None
    """The ledger's. A trial that has not started has none."""
    trial: FrozenTrial
    joint_draw: tuple[Any, Any] = (None, None)
    """The space and the values that a multivariate sampler has drawn at once, which may not all be in use yet."""


class StudyJournal:
    """The ledger's attachments are named `CALL/call`, `CALL/trial/NUMBER` and so on, by the index of the call."""

    def __init__(self, recorder: Recorder, study: optuna.Study, modules: Collection[str]) -> None:
        self._recorder, self._study, self._modules = recorder, study, modules
        self._is_in_memory = isinstance(study._storage, InMemoryStorage)
        self._index, self._earlier_trials = -1, 0
        self._saved: dict[int, dict[str, bytes]] = {}
        for name, content in recorder.saved.items():
            index, _, rest = name.partition("/")
            self._saved.setdefault(int(index), {})[rest] = content
        self._numbers: dict[int, int] = {}
        """The ledger's number of each trial that has not ended, by the study's."""
        self._joint_draws: dict[int, tuple[Any, Any]] = {}
        self.was_interrupted = bool(recorder.saved) and recorder.sweep.state != "finished"
        self.call = Call(None)

    @property
    def has_later_call(self) -> bool:
        """Whether an earlier run went on to the next call. This one then stays as it ended."""
        return self._index + 1 in self._saved

    @property
    def trials_left(self) -> float:
        if self.call.is_stopped or self.has_later_call:
            return 0
        return math.inf if self.call.n_trials is None else self.call.n_trials + self.call.added - self.call.ended

    @property
    def total_trials(self) -> int | None:
        """The budget of all calls so far."""
        return None if self.call.n_trials is None else self._earlier_trials + self.call.n_trials + self.call.added

    @property
    def seconds(self) -> float:
        """The time that this call has searched for, over all runs. hpo's own start is not counted."""
        return self.call.seconds if self._began_at is None else time.monotonic() - self._began_at

    def number_of(self, study_number: int) -> int | None:
        return self._numbers.get(study_number)

    def begin_call(
        self, func: Callable[..., Any], callbacks: Sequence[Any], n_trials: int | None, total_trials: int | None
    ) -> None:
        """`total_trials` is a budget for the whole sweep, which takes the place of `n_trials`."""
        self._index, self._earlier_trials = self._index + 1, self._earlier_trials + self.call.ended
        roots = {"the objective": func} | {type(each).__name__ + "'" * i: each for i, each in enumerate(callbacks)}
        self._captured = CapturedState(roots, self._modules, shared=self._study)
        self._has_callbacks = bool(callbacks)
        saved = self._saved.get(self._index, {})
        self.call = Call(**json.loads(saved["call"])) if "call" in saved else Call(n_trials)
        if total_trials is not None:
            self.call.n_trials = max(0, total_trials - self._earlier_trials)
        elif self._is_in_memory or n_trials is None or n_trials > (self.call.n_trials or 0):
            self.call.n_trials = n_trials  # A script with a database may ask only for the trials that it still lacks.
        self._began_at: float | None = None
        if self._index == 0:
            name = self._study.study_name
            inputs: dict[str, Any] = {"the study's name": None if name.startswith("no-name-") else name}
            self._recorder.compare_inputs(inputs | self._captured.plain_checksums())
        self._attach_call()

    def restore(self) -> list[FrozenTrial]:
        """Puts back what earlier runs did in this call. Returns the trials whose end only the study's storage has."""
        saved, reporter = self._saved.pop(self._index, {}), self._recorder.reporter
        if not saved:
            return []
        self._captured.dumps((self._study.sampler, self._study.pruner))  # This makes their lambdas known to pickle.
        unrecorded = self._restore_trials(saved)
        self._restore_sampler(saved.get("sampler"))
        if "generators" in saved:
            restore_generators(pickle.loads(saved["generators"]))
        lost = self._captured.restore(saved["variables"]) if "variables" in saved else []
        lost += self._restore_attributes(saved["attributes"]) if "attributes" in saved else []
        lost += sorted(self._captured.changed) if unrecorded else []
        if self.call.ended and (lost := list(dict.fromkeys([*lost, *sorted(self._captured.unreadable)]))):
            reporter.warn(
                f"What the trials of the earlier run did to {', '.join(lost)} could not be saved, so the script does "
                "not see it now. To run all trials again, add --set name=NEW_NAME."
            )
        if self._index == 0 and self.call.ended:
            reporter.note("The study has the trials of the earlier run back. --set name=NEW_NAME would start anew.")
        if self.has_later_call and saved.get("error"):
            raise pickle.loads(saved["error"])  # The script has caught this before, and will again.
        return unrecorded

    def awaiting_callbacks(self) -> list[FrozenTrial]:
        """The trials whose callbacks were cut short, or raised."""
        numbers = [] if self.has_later_call else self.call.awaiting_callbacks
        return [copy.deepcopy(self._study.get_trials(deepcopy=False)[number]) for number in numbers]

    def start_trial(self, trial: optuna.Trial) -> int:
        """Returns the ledger's number for it."""
        with self._recorder.transaction():
            self._began_at = self._began_at or time.monotonic() - self.call.seconds
            number = self._numbers.setdefault(trial.number, len(self._recorder.trials))
            self._recorder.start_trial(number)
            trial._cached_frozen_trial.intermediate_values = {}  # A database has those of an interrupted attempt.
            if trial.number in self._joint_draws:
                trial.relative_search_space, trial._relative_params = self._joint_draws.pop(trial.number)
            self.save_draws(trial)
        return number

    def save_draws(self, trial: optuna.Trial) -> None:
        """Saves a running trial's values together with the sampler that has drawn them."""
        joint_draw = trial.relative_search_space, trial._relative_params
        self._save_trial(self._study._storage.get_trial(trial._trial_id), joint_draw)
        self._save_sampler()
        if not self._is_in_memory:  # The ledger must know of whatever the database has.
            self._recorder.write()

    def end_trial(self, trial: FrozenTrial) -> None:
        self._save_trial(trial, (None, None))
        del self._numbers[trial.number]
        self.call.ended += 1
        self.call.awaiting_callbacks += [trial.number] * self._has_callbacks
        self.save_state()

    def end_callbacks(self, trial: FrozenTrial) -> None:
        with self._recorder.transaction():
            self.call.awaiting_callbacks.remove(trial.number)
            self.save_state()

    def end_call(self, error: Exception | None) -> None:
        self._attach("error", (error and self._captured.dumps(error)) or b"")
        if error is None:
            self.save_state(thorough=True)

    def add_trial(self, params: dict[str, Any]) -> None:
        self._study.enqueue_trial(params)
        self.call.added += 1
        self._save_waiting()
        self._attach_call()

    def save_state(self, *, thorough: bool = False) -> None:
        storage, study_id = self._study._storage, self._study._study_id
        with self._recorder.transaction():
            self.call.is_stopped |= self._study._stop_flag
            if self._captured.update(thorough=thorough):
                self._attach("variables", self._captured.save())
            if self._is_in_memory:
                attributes = storage.get_study_user_attrs(study_id), storage.get_study_system_attrs(study_id)
                self._attach("attributes", self._captured.dumps(attributes) or b"")
            self._attach("generators", pickle.dumps(generator_states()))
            self._save_sampler()
            self._save_waiting()
            self._attach_call()
            self._recorder.write()

    def _attach(self, name: str, content: bytes) -> None:
        self._recorder.attach(f"{self._index}/{name}", content)

    def _attach_call(self) -> None:
        self.call.seconds = self.seconds
        self._attach("call", json.dumps(asdict(self.call)).encode())

    def _save_trial(self, trial: FrozenTrial, joint_draw: tuple[Any, Any]) -> None:
        """Its user attributes, which may be models, are saved apart, and as text too in case they cannot be loaded."""
        bare, number = copy.copy(trial), self._numbers[trial.number]
        bare.user_attrs = plain_values(trial.user_attrs)
        parts = self._captured.dumps(_SavedTrial(number, bare, joint_draw)), self._captured.dumps(trial.user_attrs)
        self._attach(f"trial/{number}", pickle.dumps(parts))

    def _load_trial(self, content: bytes) -> _SavedTrial | None:
        whole, user_attrs = map(_loads, pickle.loads(content))
        if whole is None or user_attrs is None:
            what = "values, so it is left out" if whole is None else "user attributes, which are text now"
            self._recorder.reporter.warn(f"A trial of the earlier run could not save its {what}.")
        else:
            whole.trial.user_attrs = user_attrs
        return whole  # type: ignore[no-any-return]

    def _save_waiting(self) -> None:
        if self._is_in_memory:
            waiting = self._study.get_trials(deepcopy=False, states=(TrialState.WAITING,))
            self._attach("waiting", self._captured.dumps(waiting) or b"")

    def _save_sampler(self) -> None:
        self._attach("sampler", self._captured.dumps((self._study.sampler, self._study.pruner)) or b"")

    def _restore_sampler(self, saved: bytes | None) -> None:
        if saved is None:
            return
        earlier = None if self._recorder.is_edited else _loads(saved)  # An edit may have changed its settings.
        if earlier is None:
            self._study.sampler.reseed_rng()  # Or its seed would repeat the first trials.
            self._recorder.reporter.warn("The sampler is not the one that was saved, so it goes on with a new seed.")
            return
        for own, state in zip((self._study.sampler, self._study.pruner), earlier, strict=True):
            vars(own).update(vars(state))

    def _restore_attributes(self, saved: bytes) -> list[str]:
        if (attributes := _loads(saved)) is None:
            return ["study.user_attrs"]
        storage = self._study._storage
        for values, store in zip(attributes, (storage.set_study_user_attr, storage.set_study_system_attr), strict=True):
            for name, value in values.items():
                store(self._study._study_id, name, value)
        return []

    def _restore_trials(self, saved: dict[str, bytes]) -> list[FrozenTrial]:
        loaded = (self._load_trial(content) for name, content in saved.items() if name.startswith("trial/"))
        entries = {trial.number: _SavedTrial(None, trial) for trial in _loads(saved.get("waiting")) or ()}
        entries |= {entry.trial.number: entry for entry in loaded if entry is not None}
        existing, unrecorded = self._study.get_trials(deepcopy=False), []
        for _, (number, trial, joint_draw) in sorted(entries.items()):
            found = existing[trial.number] if trial.number < len(existing) else None
            was_running = number is not None and not trial.state.is_finished()
            if found is not None and found.state.is_finished():
                if was_running and found.state is not TrialState.FAIL:  # A failure that ends a script uses no budget.
                    self._numbers[found.number] = number or 0
                    unrecorded.append(found)
            elif was_running and self.has_later_call:
                trial.state = TrialState.FAIL
                self._put(trial, found)
            elif was_running:
                study_number = self._put(trial, found)
                self._numbers[study_number], self._joint_draws[study_number] = number or 0, joint_draw
            else:
                self._put(trial, found)
        return unrecorded

    def _put(self, trial: FrozenTrial, existing: FrozenTrial | None) -> int:
        """Stores a trial, in place of the unfinished one with its number if there is one. Returns its number.

        An interrupted trial becomes a waiting one, which Optuna starts next, with the values that it had.
        """
        storage = self._study._storage
        if not trial.state.is_finished():
            trial.state, trial.intermediate_values = TrialState.WAITING, {}
        if existing is None:
            return storage.get_trial_number_from_id(storage.create_new_trial(self._study._study_id, trial))
        trial_id = existing._trial_id
        for name in (name for name in trial.params if name not in existing.params):
            distribution = trial.distributions[name]
            storage.set_trial_param(trial_id, name, distribution.to_internal_repr(trial.params[name]), distribution)
        for step, value in trial.intermediate_values.items():
            storage.set_trial_intermediate_value(trial_id, step, value)
        for name, value in trial.user_attrs.items():
            storage.set_trial_user_attr(trial_id, name, value)
        for name, value in trial.system_attrs.items():
            storage.set_trial_system_attr(trial_id, name, value)
        if trial.state.is_finished():
            storage.set_trial_state_values(trial_id, TrialState.RUNNING)
        storage.set_trial_state_values(trial_id, trial.state, trial.values)
        return existing.number


def _loads(content: bytes | None) -> Any:
    """None if nothing could be saved, or if it names something that only the earlier run had."""
    with suppress(Exception):
        return pickle.loads(content or b"")
    return None
