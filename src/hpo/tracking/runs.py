"""One sweep's runs on a tracking server. Sending the same content twice changes nothing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from hpo.data.source import digest
from hpo.tracking.content import RunContent

PARENT = "sweep"
_SWEEP_ID, _KEY, _SENT = "hpo.sweep_id", "hpo.trial", "hpo.sent"
_METRICS_PER_REQUEST = 800


@dataclass
class Remote:
    """What the server is known to have of one run."""

    id: str
    artifact_uri: str
    status: str
    tags: dict[str, str]
    unread_metrics: set[str]
    points: set[tuple[str, int]] = field(default_factory=set)


class Runs:
    """Keyed by trial number as text, and PARENT. Runs are found by the sweep's UUID, never by stored ids."""

    def __init__(self, client: MlflowClient, experiment_id: str, sweep_id: str) -> None:
        self.client, self.experiment_id, self._sweep_id = client, experiment_id, sweep_id
        self.known: dict[str, Remote] = {}
        self.restored = False
        for run in sorted(self._search(), key=lambda run: (run.info.lifecycle_stage, _SENT not in run.data.tags)):
            active, key = run.info.lifecycle_stage == "active", run.data.tags[_KEY]
            if key not in self.known:
                self.known[key] = _remote(run)
                if not active:
                    client.restore_run(run.info.run_id)
                    self.restored = True
            elif active:  # A request that timed out, and was carried out all the same.
                client.delete_run(run.info.run_id)

    def send(self, key: str, content: RunContent) -> Remote:
        tags = {**content.tags, "mlflow.runName": content.name}
        if key != PARENT:
            tags["mlflow.parentRunId"] = self.known[PARENT].id
        if key not in self.known:
            first_tags = {**tags, _SWEEP_ID: self._sweep_id, _KEY: key}
            self.known[key] = _remote(self.client.create_run(self.experiment_id, _ms(content.started_at), first_tags))
        remote, sent = self.known[key], digest(content, tags)
        if remote.status != content.status:
            if content.status == "RUNNING":
                self.client.update_run(remote.id, status=content.status)
            else:
                ended_at = max((point[3] for point in content.points), default=time.time())
                self.client.set_terminated(remote.id, content.status, _ms(ended_at))
            remote.status = content.status
        if remote.tags.get(_SENT) == sent:
            return remote

        for name, text in content.texts.items():
            if remote.tags.get(f"hpo.{name}") != digest(text):
                self.client.log_text(remote.id, text, name)
            tags[f"hpo.{name}"] = digest(text)
        while remote.unread_metrics:
            history = self.client.get_metric_history(remote.id, remote.unread_metrics.pop())
            remote.points |= {(point.key, point.step) for point in history if point.value == point.value}
        # By step, since an epoch that is trained again after a damaged checkpoint has another time.
        metrics = [
            Metric(key, value, _ms(at), step)
            for key, step, value, at in content.points
            if (key, step) not in remote.points
        ]
        for start in range(_METRICS_PER_REQUEST, len(metrics), _METRICS_PER_REQUEST):
            self.client.log_batch(remote.id, metrics=metrics[start : start + _METRICS_PER_REQUEST])
        tags[_SENT] = sent
        self.client.log_batch(
            remote.id,
            metrics=metrics[:_METRICS_PER_REQUEST],
            params=[] if _SENT in remote.tags else [Param(name, value) for name, value in content.params.items()],
            tags=[RunTag(name, value) for name, value in tags.items() if remote.tags.get(name) != value],
        )
        remote.points |= {(metric.key, metric.step) for metric in metrics if metric.value == metric.value}
        remote.tags |= tags
        return remote

    def tag(self, remote: Remote, name: str, value: str) -> None:
        self.client.set_tag(remote.id, name, value)
        remote.tags[name] = value

    def _search(self) -> Iterator[Run]:
        query, token = f"tags.`{_SWEEP_ID}` = '{self._sweep_id}'", None
        while True:
            page = self.client.search_runs([self.experiment_id], query, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _remote(run: Run) -> Remote:
    return Remote(run.info.run_id, run.info.artifact_uri, run.info.status, dict(run.data.tags), set(run.data.metrics))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
