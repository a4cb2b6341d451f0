"""One sweep's runs on a tracking server. Sending the same content twice changes nothing."""

import math
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from hpo.core.hashing import digest
from hpo.tracking.content import KEY_TAG, PARENT, SWEEP_TAG, RunContent

_SENT, _LATEST_RESULT = "hpo.sent", "hpo.latest_result"
_METRICS_PER_REQUEST = 800
_BURST_SECONDS = 0.5


@dataclass
class RemoteRun:
    """What the server is known to have of one run."""

    id: str
    artifact_uri: str
    ending: tuple[str, int | None]
    """The run's status and end time."""
    tags: dict[str, str]
    unread_metrics: set[str]
    params: set[str]
    """Their names. An Optuna objective draws its parameters one by one."""
    points: set[Hashable] = field(default_factory=set)
    latest: dict[str, Metric] = field(default_factory=dict)
    """The point of each metric that MLflow shows and sorts by."""

    def add(self, points: Iterable[Metric]) -> None:
        for point in points:
            self.points.add(_identity(point))
            earlier = self.latest.get(point.key, point)
            self.latest[point.key] = max(earlier, point, key=lambda each: (each.step, each.timestamp, each.value))


class Runs:
    """A sweep's runs, keyed by trial number as text, and by PARENT.

    Runs are found by the sweep's UUID, never by stored ids. One that the user has deleted gets nothing more, and a
    sweep whose own run is deleted gets no new ones.

    `mlflow gc` leaves no trace of a run. So a tag on the experiment `counter` says how many runs this store was given,
    the sweep's and then the trials' in order. A counted run that is missing was deleted, and any other is yet to come.
    """

    def __init__(self, client: MlflowClient, experiment: Experiment, sweep_id: str, counter: Experiment) -> None:
        self.client, self.experiment_id, self._sweep_id = client, experiment.experiment_id, sweep_id
        self.known: dict[str, RemoteRun] = {}
        self.deleted: set[str] = set()
        self._has_experiment = experiment.lifecycle_stage == "active"
        self._parent_seen_at = -math.inf
        self._take_in(self._search())
        self._counter_id, self._count_tag = counter.experiment_id, f"hpo.runs.{digest(sweep_id, experiment.name)}"
        self._count = int(counter.tags.get(self._count_tag, 0))
        self.deleted |= set(map(_key_at, range(self._count))) - self.known.keys()
        self.save_count()

    @property
    def is_sweep_deleted(self) -> bool:
        return PARENT in self.deleted or not self._has_experiment

    def save_count(self) -> None:
        count = self._count
        while _key_at(count) in self.known or _key_at(count) in self.deleted:
            count += 1
        if count > self._count:
            self._count = count
            with suppress(MlflowException):  # A server that will not keep the tag still gets the runs.
                self.client.set_experiment_tag(self._counter_id, self._count_tag, str(count))

    def create(self, key: str, content: RunContent) -> RemoteRun | None:
        """The run, which is created with its tags alone if the server never had it. None if it is not wanted."""
        if key == PARENT:  # A pass begins with this one, and must not trust what the one before it saw.
            self._parent_seen_at = -math.inf
        is_new = key not in self.known and key not in self.deleted
        if is_new and not self.is_sweep_deleted and (key == PARENT or self._has_parent()):
            self._create(key, content)
        return self.known.get(key)

    def _create(self, key: str, content: RunContent) -> RemoteRun:
        tags = {name: value for name, value in content.tags.items() if value is not None}
        tags |= {**self._place(key, content), SWEEP_TAG: self._sweep_id, KEY_TAG: key}
        self.known[key] = _remote(self.client.create_run(self.experiment_id, _ms(content.started_at), tags))
        return self.known[key]

    def _replace(self, key: str, content: RunContent) -> RemoteRun:
        """MLflow cannot take a point back, so a trial that trains some epochs again gets a new run.

        In this order, a kill at any step leaves runs of which `_take_in` keeps one that is not deleted.
        """
        earlier = self.known[key]
        self.tag(earlier, _SENT, None)
        replacement = self._create(key, content)
        self.client.delete_run(earlier.id)
        return replacement

    def _has_parent(self) -> bool:
        """Asked once for a burst of new runs, since asking takes a fifth of the time that sending a run does."""
        if time.monotonic() - self._parent_seen_at > _BURST_SECONDS:
            if not self.is_alive(PARENT):
                return False
            self._parent_seen_at = time.monotonic()
        return True

    def is_alive(self, key: str) -> bool:
        """Asks the server, since a run may have been deleted after it became known."""
        return key in self.known and self.client.get_run(self.known[key].id).info.lifecycle_stage == "active"

    def send(self, key: str, content: RunContent) -> RemoteRun | None:
        if (remote := self.create(key, content)) is None:
            return None
        times = content.result_times
        sent, _, sent_at = remote.tags.get(_LATEST_RESULT, "").partition(" at ")
        if sent and list(times[int(sent) - 1 : int(sent)]) != [float(sent_at)]:
            remote = self._replace(key, content)
        tags = {name: value for name, value in content.tags.items() if value is not None} | self._place(key, content)
        tags |= {_LATEST_RESULT: f"{len(times)} at {times[-1]!r}"} if times else {}
        tags[_SENT] = digest(replace(content, ended_at=0), tags)
        if remote.tags.get(_SENT) != tags[_SENT]:
            self._fill(remote, content, tags)
        # Last, so that a run that is shown as ended is whole.
        ending = (content.status, remote.ending[1] if content.status == "RUNNING" else _ms(content.ended_at))
        if remote.ending != ending:
            if content.status == "RUNNING":
                self.client.update_run(remote.id, status=content.status)
            else:
                self.client.set_terminated(remote.id, *ending)
            remote.ending = ending
        return remote

    def find(self, key: str) -> RemoteRun | None:
        """A run that another `Runs` may have created since this one looked. None if it is yet to come, or deleted."""
        if key not in self.known and key not in self.deleted and not self.is_sweep_deleted:
            self._take_in(self._search(f" and tags.`{KEY_TAG}` = '{key}'"))
        return self.known.get(key)

    def tag(self, remote: RemoteRun, name: str, value: str | None) -> None:
        if value is not None:
            self.client.set_tag(remote.id, name, value)
            remote.tags[name] = value
        elif remote.tags.pop(name, None) is not None:
            self.client.delete_tag(remote.id, name)

    def _take_in(self, runs: Iterable[Run]) -> None:
        """Of several runs with one key, that which was sent its content counts, even if it is deleted."""
        distinct = {run.info.run_id: run for run in runs}  # A search repeats a run if its pages shift meanwhile.
        for run in sorted(distinct.values(), key=lambda run: (_SENT not in run.data.tags, run.info.lifecycle_stage)):
            is_active, key = run.info.lifecycle_stage == "active", run.data.tags.get(KEY_TAG)
            if key is None:  # Somebody has removed the tag, so the run is no longer the sweep's.
                continue
            if not is_active and key not in self.known:
                self.deleted.add(key)
            elif key not in self.known and key not in self.deleted:
                self.known[key] = _remote(run)
            elif is_active:  # A request that timed out, and was carried out all the same.
                self.client.delete_run(run.info.run_id)

    def _place(self, key: str, content: RunContent) -> dict[str, str]:
        """The tags that give a run its name and its parent."""
        parent = None if key == PARENT else self.known.get(PARENT)
        return {"mlflow.runName": content.name, **({"mlflow.parentRunId": parent.id} if parent else {})}

    def _fill(self, remote: RemoteRun, content: RunContent, tags: dict[str, str]) -> None:
        for name in content.tags.keys() - tags.keys():
            self.tag(remote, name, None)
        while remote.unread_metrics:
            remote.add(self.client.get_metric_history(remote.id, remote.unread_metrics.pop()))
        wanted = (Metric(key, value, _ms(at), step) for key, step, value, at in content.points)
        metrics = [metric for metric in wanted if _identity(metric) not in remote.points]
        remote.add(metrics)
        corrections = list(_corrections(remote.latest, content.summary))
        remote.add(corrections)
        metrics += corrections
        for start in range(_METRICS_PER_REQUEST, len(metrics), _METRICS_PER_REQUEST):
            self.client.log_batch(remote.id, metrics=metrics[start : start + _METRICS_PER_REQUEST])
        self.client.log_batch(
            remote.id,
            metrics=metrics[:_METRICS_PER_REQUEST],
            params=[Param(name, value) for name, value in content.params.items() if name not in remote.params],
            tags=[RunTag(name, value) for name, value in tags.items() if remote.tags.get(name) != value],
        )
        remote.tags |= tags
        remote.params |= content.params.keys()

    def _search(self, condition: str = "") -> Iterator[Run]:
        query, token = f"tags.`{SWEEP_TAG}` = '{self._sweep_id}'{condition}", None
        while True:
            page = self.client.search_runs([self.experiment_id], query, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _key_at(position: int) -> str:
    return str(position - 1) if position else PARENT


def _corrections(latest: dict[str, Metric], summary: dict[str, float]) -> Iterator[Metric]:
    """The points after which MLflow shows these values. It cannot change or delete a point, only add a later one."""
    for key, value in summary.items():
        shown = latest.get(key)
        if shown is None:
            yield Metric(key, value, _ms(time.time()), 0)
        elif shown.value != value and not (math.isnan(shown.value) and math.isnan(value)):
            yield Metric(key, value, max(_ms(time.time()), shown.timestamp + 1), shown.step)


def _identity(point: Metric) -> Hashable:
    """What makes two points the same one, so that it is not sent twice.

    A `best_score` gets another step once earlier epochs come in.
    """
    if point.key == "best_score":
        return point.key, point.value
    return point.key, point.step, math.isnan(point.value)


def _remote(run: Run) -> RemoteRun:
    info, data = run.info, run.data
    ending = (info.status, info.end_time)
    return RemoteRun(info.run_id, info.artifact_uri, ending, dict(data.tags), set(data.metrics), set(data.params))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
