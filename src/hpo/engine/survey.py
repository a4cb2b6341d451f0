"""Looks at the machines before a sweep is planned: their resources, and a way to run a function on a worker."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.errors import HpoError, InputError
from hpo.engine.autoscaling import wait_for_room
from hpo.engine.cluster import connected, is_joined
from hpo.engine.interface import LONGEST_WAIT_SECONDS
from hpo.engine.resources import Node, TrialResources, cluster_nodes, this_machine

WorkerFunction = Callable[[float, float], Any]
"""Takes a worker's numbers of cores and of GPUs."""


@dataclass(frozen=True)
class Survey:
    nodes: list[Node]
    run_on_a_worker: Callable[[WorkerFunction, TrialResources], Any] | None
    """None where the workers will be on this machine, for which no Ray has to be started."""


@contextmanager
def surveying(
    address: str | None, settings: Settings, document: Document, note: Callable[[str], None]
) -> Iterator[Survey]:
    """On a cluster, it waits until some node can run a trial."""
    if not is_joined(address):
        yield Survey(this_machine(), None)
        return
    gives_up_at = time.monotonic() + min(LONGEST_WAIT_SECONDS, settings.budget.time or LONGEST_WAIT_SECONDS)
    awaited: set[str] = set()

    def waiting_for(what: str) -> None:
        if time.monotonic() > gives_up_at:
            raise InputError(f"Gave up waiting for {what}. Start a worker, and run the same command again.")
        if what not in awaited:
            awaited.add(what)
            note(f"Waiting for {what}")

    with tempfile.TemporaryDirectory() as folder, connected(address, Path(folder), note):
        wait_for_room(settings.resources, document, waiting_for)
        yield Survey(list(cluster_nodes().values()), _run_on_a_worker)


def _run_on_a_worker(function: WorkerFunction, resources: TrialResources) -> Any:
    remote = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, max_calls=1)(function)
    try:
        return ray.get(remote.remote(resources.cpus, resources.gpus))
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, HpoError) else error from None
