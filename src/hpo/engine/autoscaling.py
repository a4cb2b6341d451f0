"""Asks a cluster's autoscaler for nodes, and waits for the first that can run a trial."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import ray

from hpo.config.document import Document
from hpo.config.settings import Resources
from hpo.engine.compat import autoscaler_status
from hpo.engine.resources import TrialResources, cluster_nodes, describe_cores, has_default_gpu, resolve_resources

_POLL_SECONDS = 0.5
_GPU_PATIENCE_SECONDS = 15
"""An autoscaler that has launched nothing for this long, three of its rounds, has no GPUs to give."""


class Demand:
    """Trials that have no room yet, shown to the autoscaler as empty tasks that wait for a trial's resources.

    Ray's `request_resources` would outlive a killed driver, and there is only one such request for a whole cluster.
    """

    def __init__(self) -> None:
        self._resources: TrialResources | None = None
        self._tasks: list[Any] = []
        self._empty_task = ray.remote(max_calls=0)(lambda: None)  # By default, each GPU task gets a new process.

    def set(self, resources: TrialResources, trials: int) -> None:
        if resources != self._resources:
            self.close()
        self._resources = resources
        if self._tasks:
            _, self._tasks = ray.wait(self._tasks, num_returns=len(self._tasks), timeout=0)
        while len(self._tasks) > trials:
            ray.cancel(self._tasks.pop())
        while len(self._tasks) < trials:
            self._tasks.append(self._empty_task.options(num_cpus=resources.cpus, num_gpus=resources.gpus).remote())

    def close(self) -> None:
        while self._tasks:
            ray.cancel(self._tasks.pop())


def wait_for_room(asked: Resources, document: Document, waiting: Callable[[str], None]) -> TrialResources:
    """Returns once a node can run a trial. `waiting` is told what is missing, and ends the wait by raising."""
    may_get_gpu, launching_at = True, time.monotonic()
    with closing(Demand()) as demand:
        while True:
            nodes, autoscaler = list(cluster_nodes().values()), autoscaler_status()
            if not autoscaler.is_present and any(node.get("CPU") for node in nodes):
                return resolve_resources(asked, nodes, document)
            if autoscaler.is_launching or not autoscaler.is_present:
                launching_at = time.monotonic()
            may_get_gpu &= time.monotonic() - launching_at < _GPU_PATIENCE_SECONDS
            has_gpu = has_default_gpu(nodes) or (autoscaler.is_present and may_get_gpu)
            resources = TrialResources.of(asked, has_gpu=has_gpu)
            if resources.workers(nodes):
                return resources
            demand.set(resources, asked.max_concurrent or 1)
            node = (
                f"a node with {f'{resources.gpus:g} GPU and ' * bool(resources.gpus)}{describe_cores(resources.cpus)}"
            )
            waiting(f"the autoscaler to start {node}" if autoscaler.is_present else f"{node} to join the cluster")
            time.sleep(_POLL_SECONDS)
