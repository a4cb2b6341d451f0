"""`hpo stop` and `hpo add`: put an order in a sweep's ledger, and wait a little for a running sweep to carry it out."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpo.config.document import Document
from hpo.config.domains import Domain, Range
from hpo.config.nesting import flat_values
from hpo.config.parameters import ParameterReader
from hpo.core.errors import InputError, StorageError, suggest
from hpo.core.formatting import show
from hpo.core.hyperparameter import UNSET, Config, Hyperparameter
from hpo.core.task import SCRIPT, VISION
from hpo.core.trial import RESUMABLE, Parent, SavedFile, Trial, full_length
from hpo.results.snapshot import Snapshot
from hpo.storage.files import copy_folder, sha256_of
from hpo.storage.folder import PARENTS, StrPath, find_sweep, is_held, output_folder
from hpo.storage.ledger import Ledger
from hpo.storage.records import Order, OrderKind, SweepRecord
from hpo.sweep.early_stop import request_stop

_PATIENCE_SECONDS, _POLL_SECONDS = 10, 0.1
_COPY_TRIES = 5


def stop(place: StrPath, trial: int | None, output: StrPath | None = None) -> str:
    """Stops one trial for good, or else the running sweep. Returns a sentence about what has become of it."""
    if trial is None:
        return _stop_sweep(place, output)
    folder = find_sweep(place, output)
    state = _trial(Snapshot(folder), trial).state
    if state not in RESUMABLE:
        return f"Trial {trial} has already ended: its state is {state}."
    _give(folder, Order(OrderKind.STOP_TRIAL, trial))
    return f"Trial {trial} is stopped, and keeps the results that it has."


def _stop_sweep(place: StrPath, output: StrPath | None) -> str:
    if_starting = "A run of it that is just starting will stop before it trains."
    for meaning in (Path(place).expanduser(), output_folder(output) / place):
        request_stop(meaning)
    try:
        folder = find_sweep(place, output)
    except InputError as error:
        raise InputError(f"{error} {if_starting}") from None
    if not is_held(folder):
        return f"Sweep '{folder.name}' is not training. {if_starting}"
    Ledger(folder).add_order(Order(OrderKind.STOP_SWEEP))
    has_stopped = _wait_until(lambda: not is_held(folder))
    return f"Sweep '{folder.name}' {'has stopped' if has_stopped else 'is stopping'}. `hpo run` continues it."


def add(folder: Path, values: Config, parent: int | None, warn: Callable[[str], None]) -> int | None:
    """Queues a trial, and returns its number. That is None until a run of the sweep has taken the order."""
    snapshot = Snapshot(folder)
    domains = _domains(snapshot.record)
    params = flat_values(values, domains)
    if not params and parent is None:
        raise InputError("Give the values to try, such as lr=0.001, or a trial to continue from.")
    for name, value in params.items():
        _check_value(name, value, domains, warn, may_be_outside=name in snapshot.record.settings.parameters)
    if parent is None:
        return _give(folder, Order(OrderKind.ADD_TRIAL, params=params)).trial
    if snapshot.record.task.kind == SCRIPT:
        raise InputError("A script's own library starts its trials, so none can start from another. Remove --from.")
    original = _trial(snapshot, parent)
    if snapshot.record.task.kind == VISION:
        from hpo.vision.continuing import require_continuable

        require_continuable(original, params, snapshot.record.defaults, has_folds=bool(snapshot.record.settings.folds))
    start = _copy_checkpoint(folder, parent, full_length({**original.config, **params}), warn)
    return _give(folder, Order(OrderKind.ADD_TRIAL, params={**original.params, **params}, parent=start)).trial


def _give(folder: Path, order: Order) -> Order:
    """Returns the order as it then stands in the ledger. Raises if the sweep has refused it."""
    ledger = Ledger(folder)
    number = ledger.add_order(order)
    _wait_until(lambda: ledger.orders()[number].done or not is_held(folder))
    order = ledger.orders()[number]
    if order.refusal:
        raise InputError(order.refusal)
    return order


def _wait_until(condition: Callable[[], bool]) -> bool:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while not condition() and time.monotonic() < give_up_at:
        time.sleep(_POLL_SECONDS)
    return condition()


def _trial(snapshot: Snapshot, number: int) -> Trial:
    if type(number) is not int or not 0 <= number < len(snapshot.trials):
        raise InputError(f"There is no trial {number!r}. `hpo status` lists the sweep's trials.")
    return snapshot.trials[number]


def _domains(record: SweepRecord) -> dict[str, list[Domain]]:
    """The values of each parameter of the sweep file, or of those that an Optuna objective has drawn so far."""
    document, domains = Document({}, "sweep", Path()), {}
    for name, entry in record.settings.parameters.items():
        reader = ParameterReader(document, [Hyperparameter(name, None, UNSET, range_kind=float)], None)
        domains[name] = [case.domain for case in reader.read(name, entry).cases]
    return domains | {name: [case.domain for case in cases] for name, cases in record.search_space.items()}


def _check_value(
    name: str, value: Any, domains: Mapping[str, list[Domain]], warn: Callable[[str], None], *, may_be_outside: bool
) -> None:
    """A number may lie outside the sweep file's space. Any other value that is not listed is more likely a slip."""
    if name not in domains:
        advice = suggest(name, domains) if domains else "Try again once a trial has drawn it."
        raise InputError(f"'{name}' is not among the sweep's parameters. {advice}")
    if any(value in domain for domain in domains[name]):
        return
    allowed, examples = " or ".join(map(str, domains[name])), [_example(domain) for domain in domains[name]]
    if not may_be_outside:
        raise InputError(f"The objective draws {name} from {allowed}, and not {show(value)}.")
    kinds = {type(example) for example in examples}
    if not (type(value) in (int, float) and abs(value) < 1e300 and kinds & {float, type(value)}):
        raise InputError(f"{name} takes {allowed}, and not {show(value)}. To try that, add it to the sweep file first.")
    warn(f"{name}={show(value)} is outside the sweep's {allowed}. It is tried all the same, and can win.")


def _example(domain: Domain) -> Any:
    if isinstance(domain, Range):
        return int(domain.low) if domain.integer else float(domain.low)
    return next((value for value in domain if type(value) is float), domain.values[0])


def _copy_checkpoint(folder: Path, number: int, epochs: float, warn: Callable[[str], None]) -> Parent:
    """The copy outlives the original, which a running sweep may delete at any moment."""
    for _ in range(_COPY_TRIES):
        snapshot = Snapshot(folder)
        trial = snapshot.trials[number]
        saved, epoch = _checkpoint_to_continue(snapshot, trial)
        if epoch >= epochs:
            raise InputError(
                f"The checkpoint of trial {number} is from epoch {epoch:g} of {epochs:g}, which leaves nothing to "
                f"train. Add epochs={2 * epoch:g}, for example."
            )
        copy = f"{PARENTS}/{uuid.uuid4().hex[:8]}-{saved.name}"
        if _copy_intact(snapshot.checkpoints.path(number, saved.name), folder / copy, saved.sha256):
            if 0 < epoch < trial.checkpoint_epoch:
                warn(f"Trial {number} has kept only its best checkpoint, so the new trial starts from epoch {epoch:g}.")
            return Parent(number, copy, epoch)
    raise InputError(f"The checkpoint of trial {number} is gone or damaged. Only the best `keep_checkpoints` are kept.")


def _copy_intact(source: Path, destination: Path, sha256: str | None) -> bool:
    """Copies a file or a folder, unless it is gone or has another digest. Files of format 1 have none."""
    try:
        destination.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            copy = Path(scratch, source.name)
            if source.is_dir():
                copy.mkdir()
                copy_folder(source, copy)
            else:
                shutil.copyfile(source, copy)
            if sha256 not in (None, sha256_of(copy)):
                return False
            copy.rename(destination)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StorageError.at(destination, error.strerror) from None
    return True


def _checkpoint_to_continue(snapshot: Snapshot, trial: Trial) -> tuple[SavedFile, float]:
    """An image trial's best weights, or the latest checkpoint that a function still has. Also `Parent.epoch`."""
    if snapshot.record.task.kind == VISION:
        found = [(weights, 0.0)] if (weights := snapshot.record.metric.best_weights(trial.history)) else []
    else:
        found = [(result.state, result.epoch) for result in reversed(trial.history) if result.state]
    if not found:
        advice = "" if snapshot.record.task.kind == VISION else " A function must save one, and ask Tune for one."
        raise InputError(f"Trial {trial.number} has no checkpoint to continue from.{advice}")
    return next((each for each in found if snapshot.checkpoints.path(trial.number, each[0].name).exists()), found[0])
