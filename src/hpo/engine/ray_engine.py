"""The engine that runs every sweep: a private Ray on this machine, or the user's cluster."""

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
        from hpo.engine.cluster import connected, is_joined
        from hpo.engine.resources import RayCluster, cluster_nodes, resolve_resources

        joined = is_joined(self._address)
        with connected(self._address, folder, dispatcher.warn) as scratch:
            dispatcher.engine_started()
            from hpo.engine.tuner import run_jobs

            nodes = cluster_nodes()
            resources = resolve_resources(self._resources, nodes, self._document)
            dispatcher.workers_found(resources.describe(nodes), cpus=resources.cpus, gpus=resources.gpus)
            runner_factory = task.runner_factory(RayCluster(resources) if joined else None)
            run_jobs(dispatcher, runner_factory, checkpoints, resources, scratch)
