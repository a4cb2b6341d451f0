"""The sections of a sweep file, as frozen types. `parameters` and `constraints` are read further by `building`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from hpo.config.datasets import DATASETS, HELD_OUT_FRACTION, SAMPLE
from hpo.config.document import Document
from hpo.config.secrets import redact
from hpo.core.errors import suggest
from hpo.core.hyperparameter import Hyperparameter, as_number
from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import Trial

SAMPLERS = ("auto", "tpe", "gp", "cmaes", "qmc", "nsga2", "random", "grid")
UNLEARNING_SAMPLERS = ("random", "grid", "qmc")
"""Those that take no notice of earlier trials' scores."""

_LAYOUT_KEYS = (
    "splits",
    "exclude",
    "leave_out",
    "relabel",
    "images",
    "groups",
    "split_values",
    "multi_label",
    "label_separator",
    "class_names",
    "levels",
    "bands",
    "join",
    "sheet",
)
_KEYS_OF_A_SOURCE = {*_LAYOUT_KEYS, "columns", "skip_unlabelled"} - {"leave_out", "relabel", "levels", "bands"}
_SUBJECTS = ("data", "train", "command")
_MODES = {"min": "min", "minimize": "min", "max": "max", "maximize": "max"}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *")


def _one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(Hyperparameter("", str, choices[0], choices=choices).parse)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number.")
    return as_number(value)


def parse_seconds(value: Any) -> Any:
    if not isinstance(value := _number(value), str):
        return value
    if _SPAN.sub("", text := value.strip().lower()) or not text:
        raise ValueError(f"'{value}' is not a duration. Write one such as 90s, 10m or 1h30m.")
    return sum(float(amount) * _UNIT_SECONDS[unit[0]] for amount, unit in _SPAN.findall(text))


def _megabytes(value: Any) -> float:
    return _in_units(value, {"kb": 1e-3, "mb": 1, "gb": 1e3, "kib": 2**10 / 1e6, "mib": 2**20 / 1e6}, "15MB")


def _milliseconds(value: Any) -> float:
    return _in_units(value, {"ms": 1, "s": 1e3}, "20ms")


def _in_units(value: Any, units: dict[str, float], example: str) -> float:
    """A bare number is refused, since a size in bytes would be as likely as one in megabytes."""
    found = re.fullmatch(r"([\d.]+(?:e[-+]?\d+)?) *([a-z]+)", str(value).strip().lower())
    if not found or found[2] not in units:
        raise ValueError(f"'{value}' is not a number with a unit. Write one such as {example}.")
    return float(found[1]) * units[found[2]]


def _with_unit(unit: str) -> PlainSerializer:
    return PlainSerializer(lambda amount: f"{amount:.12g}{unit}", return_type=str)


def _folder_name(name: str) -> str:
    if not name.strip() or name.startswith(".") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise ValueError(
            f"{name!r} cannot name a folder. Use up to 200 bytes with no slash and no leading dot; "
            "--output chooses where the folder goes."
        )
    return name


def _gpus(value: Any) -> Any:
    if value == "auto":
        return value
    amount = _number(value)
    if not isinstance(amount, int | float) or not (0.01 <= amount < 1 or (amount >= 0 and amount % 1 == 0)):
        raise ValueError(f"{value!r} is not possible. A trial takes auto, whole GPUs, or a share of one such as 0.25.")
    return amount


def _cpus(value: Any) -> Any:
    if value == "auto":
        return value
    amount = _number(value)
    if not isinstance(amount, int | float) or not 0.01 <= amount < float("inf"):
        raise ValueError(f"{value!r} is not possible. A trial takes auto, or a number of cores from 0.01 on.")
    return amount


def _tracking_uri(uri: str) -> str:
    if not re.match(r"(?!file:)[a-z][\w+.-]*://|databricks", uri):
        raise ValueError("This is not a tracking server or database. Write http://HOST:PORT or sqlite:///FILE.")
    return uri


def parse_reference(text: str) -> str:
    location, _, name = (part.strip() for part in text.rpartition(":"))
    is_module = all(part.isidentifier() for part in location.split("."))
    if not (name.isidentifier() and (location.endswith(".py") or is_module)):
        raise ValueError(
            f"{text!r} does not name a function or a dict. Write FILE.py:NAME or PACKAGE.MODULE:NAME, where NAME is "
            "defined at the top level of that file."
        )
    return f"{location}:{name}"


def _sampler(value: Any) -> Any:
    if isinstance(value, str) and (":" in value or value.endswith(".py")):
        return parse_reference(value)
    return Hyperparameter("", str, "auto", choices=SAMPLERS).parse(value)


@dataclass(frozen=True)
class MetricSetting:
    """One entry of `metric`."""

    name: str
    mode: Literal["min", "max"] | None = None
    """None where the file gives only a name. The task then fills it in, or refuses the name."""
    pattern: str | None = None
    """For a command, a regular expression whose one group is the value in a line of its output."""


def _metric(entry: Any) -> dict[str, Any]:
    keys = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(keys, dict):
        raise ValueError("Give a metric's name, or a name and a direction: {name: rmse, mode: min}.")
    if unknown := sorted(keys.keys() - {"name", "mode", "pattern"}):
        raise ValueError(f"'{unknown[0]}' is an unknown key. {suggest(unknown[0], ('name', 'mode', 'pattern'))}")
    if not isinstance(keys.get("name"), str) or not keys["name"]:
        raise ValueError("A metric needs a name, as in {name: rmse, mode: min}.")
    mode = keys.get("mode")
    if mode is not None and str(mode).lower() not in _MODES:
        raise ValueError(f"The mode is {mode!r}. Write `min` if lower is better, or `max` if higher is.")
    return {"name": keys["name"], "mode": _MODES.get(str(mode).lower()), "pattern": _pattern(keys.get("pattern"))}


def _pattern(pattern: Any) -> str | None:
    try:
        if pattern is None or re.compile(str(pattern)).groups == 1:
            return pattern and str(pattern)
    except re.error as error:
        raise ValueError(f"The pattern is not a regular expression: {error}.") from None
    raise ValueError(r"The pattern needs exactly one group, around the number: 'Accuracy is ([\d.]+)'.")


def _command(command: Any) -> Any:
    """A line is split as a shell would split it."""
    if isinstance(command, str):
        words = shlex.split(command.replace("\\\n", " "), comments=False)
        if operators := [
            word for word in shlex.split(command, posix=False) if re.fullmatch(r"[|&;]+|\d?[<>]\S*", word)
        ]:
            raise ValueError(f"No shell runs this, so `{operators[0]}` would not work. Put the line in a script.")
        command = words
    if command == []:
        raise ValueError("Give a program and its arguments, such as: python train.py ${args}")
    return _texts(command)


def _metrics(value: Any) -> list[dict[str, Any]]:
    if value == []:
        raise ValueError("List at least one metric, or remove the line.")
    return [_metric(entry) for entry in (value if isinstance(value, list) else [value])]


def _dump_metrics(metrics: tuple[MetricSetting, ...]) -> Any:
    entries = [{key: value for key, value in asdict(metric).items() if value is not None} for metric in metrics]
    return entries[0] if len(entries) == 1 else entries


def _texts(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    values = value if isinstance(value, list) else [] if value is None else [value]
    return [str(each).lower() if isinstance(each, bool) else each for each in values]


def _separator(text: str) -> str:
    if not text:
        raise ValueError("This is empty. In YAML, a bar or a space needs quotes: '|'.")
    return text


def _levels(values: Any) -> Any:
    if values == "full":
        return values
    if not (isinstance(values, list | tuple) and len(values) == 2):
        raise ValueError("Give the values that become black and white, such as [0, 4095], or write `full`.")
    low, high = map(_number, values)
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise ValueError(f"{list(values)} is no range. Give two numbers, the lower first.")
    return low, high


def _bands(values: Any) -> Any:
    if len(values := _texts(values)) not in (0, 1, 3):
        raise ValueError("Give one band for grey, or three for red, green and blue. They are counted from 1.")
    return values


Texts = Annotated[list[str], BeforeValidator(_texts)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Seed = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**32)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(_number), Field(gt=0, le=0.45)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value


class Columns(Section):
    path: str | None = None
    label: Texts = []
    split: str | None = None
    group: str | None = None


class BySplit(Section):
    train: Texts = []
    val: Texts = []
    test: Texts = []


class Data(Section):
    dataset: Annotated[str, _one_of(*DATASETS)] | None = None
    root: str | None = None
    path: str | list[Any] | None = None
    """The other keys describe the first of a list. Each further one is a path, or a mapping with keys of its own."""
    splits: BySplit = BySplit()
    exclude: Texts = []
    leave_out: str | None = None
    relabel: str | None = None
    images: Texts = []
    groups: Texts = []
    join: Texts = []
    sheet: str | None = None
    columns: Columns = Columns()
    split_values: BySplit = BySplit()
    multi_label: bool | None = None
    label_separator: Annotated[str, AfterValidator(_separator)] | None = None
    skip_unlabelled: bool = False
    class_names: dict[str, str] = {}
    levels: Annotated[tuple[float, float] | Literal["full"], BeforeValidator(_levels)] | None = None
    bands: Annotated[list[Count], BeforeValidator(_bands)] = []
    image_size: Annotated[Count, Field(ge=4, le=2048)] | None = None
    resize: Annotated[str, _one_of("crop", "squash", "pad")] | None = None
    """Unset is `squash` for a new sweep, and what it began with for one that continues."""
    channels: Annotated[Literal[1, 3], BeforeValidator(_number)] | None = None
    val_fraction: Fraction = HELD_OUT_FRACTION
    test_fraction: Annotated[float, BeforeValidator(_number), Field(ge=0, le=0.45)] = HELD_OUT_FRACTION
    folds: Annotated[Count, Field(ge=2, le=20)] | None = None
    seed: Seed = 0
    duplicates: Annotated[str, _one_of("group", "keep")] | None = None
    """Unset is `group` for a new sweep on the user's images, and what it began with for one that continues."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.dataset is None) == (self.path is None):
            raise ValueError(f"Give either `path`, to your own images, or `dataset`: {', '.join(DATASETS)}.")
        if isinstance(self.path, list) and not (self.path and isinstance(self.path[0], str)):
            raise ValueError("A list in `path` starts with a folder or a table, which the other keys describe.")
        self.further_sources()
        if self.root and self.dataset in (None, SAMPLE):
            raise ValueError("`root` names a copy of a data set that would be downloaded. Remove it.")
        if self.dataset and (keys := self.model_dump(exclude_defaults=True, include=set(_LAYOUT_KEYS))):
            raise ValueError(f"`{next(iter(keys))}` describes your own images. Remove it, or give their `path`.")
        if self.label_separator and self.multi_label is False:
            raise ValueError("`label_separator` gives an image several labels. Remove it, or `multi_label: false`.")
        if self.dataset and self.duplicates == "group":
            raise ValueError("A built-in set keeps its published splits. Remove `duplicates`.")
        for place in (*self.splits.train, *self.splits.val, *self.splits.test, *self.groups, *self.exclude):
            if place.count("<group>") > 1:
                raise ValueError(f"The pattern '{place}' has <group> twice. Write * for one of them.")
        return self

    @property
    def first_path(self) -> str | None:
        return self.path[0] if isinstance(self.path, list) else self.path

    def further_sources(self) -> list["Data"]:
        """A section for each path after the first. It shares the class names and, if it is a table, the columns."""
        sources = []
        for entry in self.path[1:] if isinstance(self.path, list) else ():
            keys = entry if isinstance(entry, dict) else {"path": entry}
            if not isinstance(keys.get("path"), str):
                raise ValueError("Each further entry of `path` is a path, or a mapping with `path` and its own keys.")
            if unknown := sorted(keys.keys() - {"path", *_KEYS_OF_A_SOURCE}):
                raise ValueError(f"A further path has no key '{unknown[0]}'. {suggest(unknown[0], _KEYS_OF_A_SOURCE)}")
            shared = {"class_names", "multi_label"}
            if Path(keys["path"]).suffix.lower() == Path(str(self.first_path)).suffix.lower() != "":
                shared |= {"columns", "split_values", "label_separator", "skip_unlabelled", "sheet"}
            sources.append(Data.model_validate(self.model_dump(include=shared, exclude_defaults=True) | keys))
        return sources

    @property
    def is_multi_label(self) -> bool:
        return bool(self.multi_label or self.label_separator)


class Budget(Section):
    trials: Count | None = None
    time: Seconds | None = None
    target: Annotated[float, BeforeValidator(_number)] | None = None
    """The score that is good enough."""
    stall_timeout: Seconds | None = None
    """How long a trial may go without progress. `hpo.sweep.watchdog` has the defaults."""


class Limits(Section):
    """The most that the exported ONNX file may take: megabytes, and milliseconds for one image on one core."""

    size: Annotated[float, BeforeValidator(_megabytes), Field(gt=0), _with_unit("MB")] | None = None
    latency: Annotated[float, BeforeValidator(_milliseconds), Field(gt=0), _with_unit("ms")] | None = None

    def __bool__(self) -> bool:
        return bool(self.size or self.latency)

    def __str__(self) -> str:
        return " and ".join(self.model_dump(exclude_none=True).values())


class Resources(Section):
    gpus_per_trial: Annotated[float | Literal["auto"], BeforeValidator(_gpus)] = "auto"
    cpus_per_trial: Annotated[float | Literal["auto"], BeforeValidator(_cpus)] = "auto"
    max_concurrent: Count | None = None


class Search(Section):
    sampler: Annotated[str, BeforeValidator(_sampler)] = "auto"
    early_stopping: Annotated[str, _one_of("auto", "asha", "none")] = "auto"
    seed: Seed = 0
    max_paused: Count = 32
    points_to_evaluate: list[dict[str, Any]] = []
    warm_start: Annotated[str, Field(min_length=1)] | None = None


class Tracking(Section):
    uri: Annotated[str, AfterValidator(_tracking_uri)] | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=200)] = "hpo"
    register_as: Annotated[str, Field(pattern=r"^[^/:%]{1,200}$")] | None = Field(default=None, alias="register")
    send_pictures_and_paths: bool = False
    """Whether a store other than the embedded one gets them, and the texts that may quote a path or a group's name."""


class Confirm(Section):
    top: Count = 3
    seeds: Count = 3


class Refit(Section):
    """Marks the sweep of one trial that `hpo refit` runs: it trains on every image, and keeps its last weights."""

    of: str
    thresholds: dict[str, float] = {}
    """By class, for a multi-label model. They are the winner's, since no image is left to choose them on."""
    fills_patches: bool = False
    """Whether that sweep rounded a backbone's image size to whole patches."""
    temperature: float = 1.0
    """The winner's, for the same reason."""


class Settings(Section):
    name: Annotated[str, AfterValidator(_folder_name)]
    data: Data | None = None
    train: Annotated[str, AfterValidator(parse_reference)] | None = None
    command: Annotated[list[str], BeforeValidator(_command)] | None = None
    metric: Annotated[tuple[MetricSetting, ...], BeforeValidator(_metrics), PlainSerializer(_dump_metrics)] = ()
    budget: Budget = Budget()
    limits: Limits = Limits()
    resources: Resources = Resources()
    search: Search = Search()
    confirm: Confirm | None = None
    refit: Refit | None = None
    tracking: Tracking = Tracking()
    keep_checkpoints: Count = 3
    checkpoint_interval: Annotated[float, BeforeValidator(parse_seconds), Field(ge=0)] = 0
    compile: bool = False
    cuda_graphs: bool = False
    accept_code: str | None = Field(default=None, exclude=True)
    """The version of the user's code with which a sweep may continue, though earlier code produced its scores."""
    parameters: dict[str, Any] = {}
    constraints: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])] = []

    @model_validator(mode="before")
    @classmethod
    def _empty_data_is_a_section(cls, value: Any) -> Any:
        is_empty = value.get("data", {}) is None and not (value.get("train") or value.get("command"))
        return {**value, "data": {}} if is_empty else value

    @property
    def objectives(self) -> tuple[Metric, ...]:
        """The metric that decides the winner and then, in a Pareto search, the others."""
        assert self.metric and all(metric.mode for metric in self.metric), "The task has not checked the metrics."
        return tuple(Metric(metric.name, maximize=metric.mode == "max") for metric in self.metric)

    def rank(self, trials: Sequence[Trial]) -> Ranking:
        top, seeds = (self.confirmation.top, self.confirmation.seeds) if self.confirmation else (0, 0)
        can_win = self.budget.time is not None
        return Ranking(trials, self.objectives, top, seeds, unfinished_can_win=can_win, folds=self.folds)

    @property
    def folds(self) -> int | None:
        return self.data.folds if self.data else None

    @property
    def confirmation(self) -> Confirm | None:
        """`confirm`, or the cross-validation that takes its place. That has a fresh seed for each fold."""
        if self.folds is None:
            return self.confirm
        return (self.confirm or Confirm()).model_copy(update={"seeds": self.folds})

    @property
    def trial_limit(self) -> int | None:
        """With no limit on trials or time, a grid or a script runs whole and any other search runs 20 trials."""
        has_own_end = self.search.sampler == "grid" or not self.subjects
        if self.budget.trials is None and self.budget.time is None and not has_own_end:
            return 20
        return self.budget.trials

    @property
    def subjects(self) -> list[str]:
        """The keys that say what is trained. A sweep file has one, and the sweep of a script has none."""
        return [key for key in _SUBJECTS if getattr(self, key) is not None]

    def resolved(self) -> dict[str, Any]:
        """Every setting with its value, fit to be stored: a sweep file without credentials."""
        settings = self.model_dump(mode="json", by_alias=True, exclude=set(_SUBJECTS) - set(self.subjects))
        if self.command:
            settings["command"] = list(map(redact, self.command))
        settings["tracking"]["uri"] = self.tracking.uri and redact(self.tracking.uri)
        return settings


def parse_settings(document: Document) -> Settings:
    try:
        settings = Settings.model_validate({"name": Path(document.origin).stem, **document.data})
    except ValidationError as failure:
        # A misspelt key also shows up as a missing one, and is the better thing to report.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    else:
        _require_consistent(document, settings)
        return settings
    key = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            message = f"unknown key. {suggest(key[-1], _keys_of(key[:-1]))}"
        case "missing":
            message = "this section is required. Add it."
        case _ if error["input"] is None and key not in (("data",), ("parameters",)):
            message = "this has no value. Give one, or remove the line."
        case "value_error":
            message = str(error["ctx"]["error"])
        case "model_type":
            message = f"this must be a mapping, with keys from: {', '.join(_keys_of(key))}."
        case _:
            message = f"{error['msg']}, not {redact(repr(error['input']))[:80]}."
    raise document.error(key, message)


def _require_consistent(document: Document, settings: Settings) -> None:
    if not settings.subjects:
        message = (
            "this section is required. Add it, or add `train: train.py:NAME` or a `command` to tune your own code."
        )
        raise document.error(("data",), message)
    if len(settings.subjects) > 1:
        first, second, *_ = settings.subjects
        message = f"A `{second}` loads its own data and trains by itself. Remove `{first}`, or remove `{second}`."
        raise document.error((first,), message)
    if settings.command is None and any(metric.pattern for metric in settings.metric):
        raise document.error(("metric",), "A pattern finds the metric in what a `command` prints. Remove it.")
    if settings.train is None and "parameters" not in document.data:
        raise document.error(("parameters",), "this section is required. Add it.")
    if (
        settings.data is not None
        and settings.resources.gpus_per_trial != "auto"
        and settings.resources.gpus_per_trial > 1
    ):
        message = "An image trial trains on one GPU, and each GPU gets a trial. Several are for a `train` function."
        raise document.error(("resources", "gpus_per_trial"), message)
    own_ways = {
        "compile": "Call torch.compile",
        "cuda_graphs": "Use torch.cuda.graph",
        "checkpoint_interval": "Report a checkpoint less often",
        "limits": "Measure the model",
    }
    for key, own_way in own_ways.items():
        if settings.data is None and getattr(settings, key):
            raise document.error((key,), f"This is for image sweeps. {own_way} in your code, and remove this line.")
    if settings.folds and settings.confirm and settings.confirm.seeds not in (Confirm().seeds, settings.folds):
        raise document.error(("confirm", "seeds"), "With data.folds, each fold has one fresh seed. Remove this.")
    search = settings.search
    if search.sampler == "cmaes" and len(settings.metric) > 1:
        raise document.error(("search", "sampler"), "CMA-ES has one objective. For several, use auto, tpe or nsga2.")
    if search.warm_start and search.sampler in UNLEARNING_SAMPLERS:
        message = f"The {search.sampler} sampler learns from nothing. Remove this, or use `sampler: auto`."
        raise document.error(("search", "warm_start"), message)


def _keys_of(key: tuple[int | str, ...]) -> list[str]:
    section: Any = Settings
    for step in key:
        annotation = section.model_fields[step].annotation
        section = next(iter(get_args(annotation)), annotation)
    return [field.alias or name for name, field in section.model_fields.items()]
