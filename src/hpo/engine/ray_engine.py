"""The engine that runs every sweep: a private Ray on this machine, or the user's cluster."""

from contextlib import closing
from pathlib import Path

from hpo.config.document import Document
from hpo.config.settings import Resources
from hpo.core.task import Task
from hpo.engine.interface import Dispatcher
from hpo.storage.checkpoints import Checkpoints


class RayEngine:
    """Ray takes seconds to import, so each method imports only the part that it needs."""

    def __init__(self, address: str | None) -> None:
        """`address` is a cluster to join. Without it, a Ray that this process has initialised is used, if any."""
        self._address = address

    def reserve(self, resources: Resources, document: Document) -> None:
        from hpo.engine.cluster import is_joined
        from hpo.engine.resources import resolve_resources, this_machine

        self._resources, self._document = resources, document
        if not is_joined(self._address):
            resolve_resources(resources, this_machine(), document)

    def run(self, dispatcher: Dispatcher, task: Task, checkpoints: Checkpoints, folder: Path) -> None:
        from hpo.engine.autoscaling import wait_for_room
        from hpo.engine.cluster import connected, is_joined
        from hpo.engine.compat import autoscaler_status
        from hpo.engine.nodes import RayCluster
        from hpo.engine.resources import cluster_nodes, resolve_resources

        joined = is_joined(self._address)
        with connected(self._address, folder, dispatcher.warn) as scratch:
            dispatcher.engine_started()
            from hpo.engine.tuner import run_jobs

            if joined:
                resources = wait_for_room(self._resources, self._document, dispatcher.waiting_for)
            else:
                resources = resolve_resources(self._resources, list(cluster_nodes().values()), self._document)
            autoscales = joined and autoscaler_status().is_present
            description = resources.describe(list(cluster_nodes().values()))
            if autoscales and resources.max_concurrent is None:
                description += ". To have the autoscaler add nodes, set resources.max_concurrent"
            elif autoscales:
                description += f". The autoscaler is asked for {resources.max_concurrent} at a time"
            dispatcher.workers_found(description, cpus=resources.cpus, gpus=resources.gpus)
            with closing(RayCluster(resources, dispatcher.warn, autoscales=autoscales)) as cluster:
                run_jobs(dispatcher, task.runner_factory(cluster if joined else None), checkpoints, cluster, scratch)
