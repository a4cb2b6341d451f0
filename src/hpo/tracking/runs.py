"""One sweep's runs on a tracking server. Sending the same content twice changes nothing."""

import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from hpo.core.hashing import digest
from hpo.tracking.content import KEY_TAG, PARENT, SWEEP_TAG, RunContent

_SENT = "hpo.sent"
_METRICS_PER_REQUEST = 800


@dataclass
class RemoteRun:
    """What the server is known to have of one run."""

    id: str
    artifact_uri: str
    ending: tuple[str, int | None]
    """The run's status and end time."""
    tags: dict[str, str]
    latest: dict[str, float]
    unread_metrics: set[str]
    points: set[Hashable] = field(default_factory=set)


class Runs:
    """A sweep's runs, keyed by trial number as text, and by PARENT.

    Runs are found by the sweep's UUID, never by stored ids.
    """

    def __init__(self, client: MlflowClient, experiment_id: str, sweep_id: str) -> None:
        self.client, self.experiment_id, self._sweep_id = client, experiment_id, sweep_id
        self.known: dict[str, RemoteRun] = {}
        self.restored = False
        for run in sorted(self._search(), key=lambda run: (run.info.lifecycle_stage, _SENT not in run.data.tags)):
            active, key = run.info.lifecycle_stage == "active", run.data.tags[KEY_TAG]
            if key not in self.known:
                self.known[key] = _remote(run)
                if not active:
                    client.restore_run(run.info.run_id)
                    self.restored = True
            elif active:  # A request that timed out, and was carried out all the same.
                client.delete_run(run.info.run_id)

    def send(self, key: str, content: RunContent) -> RemoteRun:
        tags = {name: value for name, value in content.tags.items() if value is not None}
        tags["mlflow.runName"] = content.name
        if key != PARENT:
            tags["mlflow.parentRunId"] = self.known[PARENT].id
        if key not in self.known:
            first_tags = {**tags, SWEEP_TAG: self._sweep_id, KEY_TAG: key}
            self.known[key] = _remote(self.client.create_run(self.experiment_id, _ms(content.started_at), first_tags))
        remote, tags[_SENT] = self.known[key], digest(replace(content, ended_at=0), tags)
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
        """A run that another `Runs` may have created since this one looked. None if it has not been yet."""
        if key not in self.known:
            for run in self._search(f" and tags.`{KEY_TAG}` = '{key}'"):
                self.known[key] = _remote(run)
        return self.known.get(key)

    def tag(self, remote: RemoteRun, name: str, value: str | None) -> None:
        if value is not None:
            self.client.set_tag(remote.id, name, value)
            remote.tags[name] = value
        elif remote.tags.pop(name, None) is not None:
            self.client.delete_tag(remote.id, name)

    def _fill(self, remote: RemoteRun, content: RunContent, tags: dict[str, str]) -> None:
        for name in content.tags.keys() - tags.keys():
            self.tag(remote, name, None)
        while remote.unread_metrics:
            remote.points |= set(map(_identity, self.client.get_metric_history(remote.id, remote.unread_metrics.pop())))
        wanted = (Metric(key, value, _ms(at), step) for key, step, value, at in content.points)
        metrics = [metric for metric in wanted if _identity(metric) not in remote.points]
        changed = {key: value for key, value in content.summary.items() if remote.latest.get(key) != value}
        metrics += [Metric(key, value, _ms(time.time()), 0) for key, value in changed.items()]
        for start in range(_METRICS_PER_REQUEST, len(metrics), _METRICS_PER_REQUEST):
            self.client.log_batch(remote.id, metrics=metrics[start : start + _METRICS_PER_REQUEST])
        self.client.log_batch(
            remote.id,
            metrics=metrics[:_METRICS_PER_REQUEST],
            params=[] if _SENT in remote.tags else [Param(name, value) for name, value in content.params.items()],
            tags=[RunTag(name, value) for name, value in tags.items() if remote.tags.get(name) != value],
        )
        remote.points |= set(map(_identity, metrics))
        remote.latest |= changed
        remote.tags |= tags

    def _search(self, condition: str = "") -> Iterator[Run]:
        query, token = f"tags.`{SWEEP_TAG}` = '{self._sweep_id}'{condition}", None
        while True:
            page = self.client.search_runs([self.experiment_id], query, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _identity(point: Metric) -> Hashable:
    """What makes two points the same one, so that it is not sent twice.

    An epoch that is trained again has another time, and a `best_score` gets another step once earlier epochs come in.
    """
    if point.key == "best_score":
        return point.key, point.value
    return point.key, point.step, math.isnan(point.value)


def _remote(run: Run) -> RemoteRun:
    info, data = run.info, run.data
    ending = (info.status, info.end_time)
    return RemoteRun(info.run_id, info.artifact_uri, ending, dict(data.tags), dict(data.metrics), set(data.metrics))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
