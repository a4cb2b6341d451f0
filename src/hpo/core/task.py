"""The boundary between a sweep and what it trains.

The sweep knows trials, results, metrics and checkpoints. A task knows how to train. There are three:
`hpo.vision`, `hpo.function` and `hpo.command`. The boundary gives way where users see one whole: the sweep file's
schema holds `data`, and results and tracking name image fields such as `test_accuracy`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import Config, Declarations
from hpo.core.job import CheckpointIO, Job, JobResult
from hpo.core.trial import Evaluation, Trial

if TYPE_CHECKING:
    from hpo.user_code.source_code import SourceCode

VISION, FUNCTION, COMMAND, SCRIPT = "vision", "function", "command", "script"
"""The kinds of task, as the ledger names them. A script runs its own trials, and hpo only records them."""
_FORMATS = ("safetensors", "onnx", "pt2")


@dataclass(frozen=True)
class TaskRecord:
    """What the ledger records about a sweep's task."""

    kind: str
    description: str
    fingerprint: str
    """A digest of what the trials' scores depend on. A sweep that has scores continues only with the same one."""
    code_digest: str | None = None
    """The digest of the user's code that all trials run, if there is any."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON that the task needs in order to show its results, such as the names of the classes."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """Digests of what only some trials depend on, such as a builder or pretrained weights, by name."""
    warnings: Sequence[str] = ()
    """What anyone who reads one of the sweep's scores should know, such as that its splits share images."""


@dataclass(frozen=True)
class ParameterSchema:
    """The hyperparameters that a task has, and its rules for them."""

    common: Declarations
    """The hyperparameters of every trial."""
    conditional: Mapping[str, Mapping[str, Declarations]] = field(default_factory=dict)
    """Those that depend on a common one's value: `conditional["optimizer"]["sgd"]` declares `momentum`."""
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The values that a free-text parameter takes in this sweep. A condition that names another is a typo."""
    constants: Mapping[str, int] = field(default_factory=dict)
    """Further names that conditions and constraints may use. A trial's own value goes before the one here."""
    measures: Mapping[str, Callable[[Config], float]] = field(default_factory=dict)
    """Quantities that constraints may use and that take work to find, such as `flops`."""
    replaces: Mapping[str, str] = field(default_factory=dict)
    """Parameters that take the place of another, so that a sweep file may not give both."""
    broken_rule: Callable[[Config], str | None] = lambda config: None
    """Says why a configuration cannot be trained, starting with the name of the parameter at fault."""
    broken_limit: Callable[[Config], str | None] = lambda config: None
    """Says why a valid configuration is over the sweep's `limits`. Finding that out may take seconds."""
    explain_unknown: Callable[[str], str | None] = lambda name: None
    """A better message than a spelling suggestion for an undeclared parameter, where there is one."""
    is_define_by_run: bool = False
    """Whether each trial draws its own values while it runs, as an Optuna objective does."""
    sets_own_length: bool = False
    """Whether it is known beforehand that `Trial.sets_own_length` holds for every trial."""


class JobRunner(Protocol):
    """Carries out jobs in a worker process, one after another."""

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        """Runs one job. `should_continue` asks the scheduler, and is called only at one of `job.rungs`."""


@dataclass(frozen=True)
class WorkerResources:
    """What one worker process may use."""

    cpus: float
    gpus: float
    scratch: Path
    """A folder on the worker's machine for temporary files."""


RunnerFactory = Callable[[WorkerResources], JobRunner]
"""Pickled in the driver, and called once in each worker. It raises a DeviceError if it cannot train there."""


class Cluster(Protocol):
    """What a task may ask about a Ray cluster, in order to get its data to the workers."""

    def object_store_bytes(self) -> float:
        """The size of the smallest node's object store."""

    def node_without(self, path: Path) -> str | None:
        """The name of a node that can run trials and does not have `path`, if there is one.

        A node that joins later without it gets no trials.
        """


class Task(Protocol):
    """A task with its inputs read and checked, ready for one run of a sweep."""

    record: TaskRecord
    parameters: ParameterSchema
    has_test_split: bool
    """Whether the winner gets a job that evaluates it."""
    saves_every_result: bool
    """Whether every result comes with a checkpoint, so that a trial can always be paused at a rung."""
    code: "dict[str, SourceCode]"
    """The inputs that are the user's code, by name."""
    trials_keep_their_code: bool
    """Whether, after an edit, the runner can carry on an earlier trial with the code that it began with."""

    @property
    def worker_settings(self) -> object:
        """What the workers get of the sweep file. While it stays equal, they can go on after an edit to that."""

    def inputs_of(self, config: Config) -> list[str]:
        """The names of the inputs, in `code` and `record.inputs`, on which a trial's score depends."""

    def measurements_of(self, config: Config) -> Mapping[str, float]:
        """Those of a trial's measurements that are taken in the driver, since a busy worker's would be off."""

    def prepare(self, note: Callable[[str], None]) -> None:
        """Does what `run` needs and `check` does not, such as downloading pretrained weights. `note` tells the user."""

    def files_to_keep(self) -> Mapping[str, bytes]:
        """Files to copy into the sweep's folder, by relative path, such as pretrained weights."""

    def with_paths(self, test: Evaluation) -> Evaluation:
        """A worker's test result, with the file of each image that it mentions."""

    def estimate_epoch_seconds(self, config: Config, cpus: float, gpus: float) -> float | None:
        """A rough guess at the time of one epoch with these resources, made without training. None if there is none."""

    def runner_factory(self, cluster: Cluster | None) -> RunnerFactory:
        """`cluster` is None when all workers are on this machine."""


@dataclass(frozen=True)
class PyfuncModel:
    """How MLflow is to load an exported checkpoint as a `pyfunc` model."""

    loader_module: str
    inputs: Mapping[str, str]
    """MLflow's type for each column, by name."""
    outputs: Mapping[str, str]
    params: Mapping[str, int]
    """The default of each parameter that a request may set."""
    requirements: list[str]
    """The distributions that loading needs, with their versions."""


@dataclass(frozen=True)
class ExportOptions:
    """What `hpo export` is asked for. A `format` or `int8` of None follows the sweep's limits."""

    format: str | None = None
    int8: bool | None = None
    recall: float | None = None
    recall_of: Sequence[str] = ()
    accuracy: float | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *_FORMATS):
            raise InputError(f"There is no format {self.format!r}. {suggest(self.format, _FORMATS)}")
        if self.recall is not None and self.accuracy is not None:
            raise InputError("A model keeps one promise. Give a recall or an accuracy, not both.")
        for name, rate in {"recall": self.recall, "accuracy": self.accuracy}.items():
            if rate is not None and not (isinstance(rate, float) and 0 < rate < 1):
                raise InputError(f"The {name} is {rate}. Give one above 0 and under 1, such as 0.98 for 98%.")

    @property
    def has_promise(self) -> bool:
        return self.recall is not None or self.accuracy is not None


class TaskOutputs(Protocol):
    """What a task makes of a stored sweep. None of it needs the data or the sweep file."""

    def copy_checkpoint(self, checkpoint: Path, folder: Path) -> None:
        """Fills the empty `folder` with a checkpoint and all that it needs to stand alone."""

    def pyfunc_model(self, checkpoint: Path) -> PyfuncModel | None:
        """None if the task cannot load its checkpoints as models."""

    def report_sections(self, record: TaskRecord, winner: Trial | None, place: str) -> str:
        """HTML about the winner, which the report shows before the search. `place` names the sweep in a command."""
