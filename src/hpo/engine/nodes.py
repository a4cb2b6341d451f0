"""The nodes that run a sweep's trials, as they come and go."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo.core.errors import InputError
from hpo.engine.autoscaling import Demand
from hpo.engine.resources import TrialResources, cluster_nodes

_RECOUNT_SECONDS = 1.0


class RayCluster:
    """Counts the workers that there is room for, and answers a task's questions about the nodes."""

    def __init__(self, resources: TrialResources, warn: Callable[[str], None], *, autoscales: bool) -> None:
        self.resources, self._warn = resources, warn
        self.required_paths: list[Path] = []
        """What a node must have in order to run trials."""
        self.excluded: set[str] = set()
        """The ids of the nodes that have turned out to lack one of them."""
        self._wanted_workers = (resources.max_concurrent or 0) if autoscales else 0
        self._demand = Demand()
        self._workers, self._counted_at = 0, -math.inf

    def object_store_bytes(self) -> float:
        return min(node["object_store_memory"] for node in cluster_nodes().values())

    def node_without(self, path: Path) -> str | None:
        def exists(path: Path) -> bool:
            return path.exists()

        self.required_paths.append(path)
        look = ray.remote(num_cpus=0)(exists)
        for node_id, node in cluster_nodes().items():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            if self.resources.fits(node) and not ray.get(look.options(scheduling_strategy=there).remote(path)):
                return _name(node_id)
        return None

    def count_workers(self, busy: int) -> int:
        """How many jobs can run at once. While `busy` jobs fill that, the autoscaler is asked for the rest."""
        if time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            self._workers, self._counted_at = self._usable_workers(), time.monotonic()
            # Excluded nodes count here, or the autoscaler would replace each with another of its kind.
            missing = self._wanted_workers - self.resources.workers(list(cluster_nodes().values()))
            self._demand.set(self.resources, max(0, missing) if busy >= self._workers else 0)
        return max(1, self._workers)

    def exclude(self, node_id: str, missing_path: str) -> None:
        if node_id in self.excluded:
            return
        self.excluded.add(node_id)
        self._counted_at = -math.inf
        fault = f"The node {_name(node_id)} has joined without {missing_path}"
        remedy = "Set HPO_CACHE to a folder that all nodes share"
        if not self._usable_workers():
            raise InputError(f"{fault}, and no other node can run trials. {remedy}, and run the same command again.")
        self._warn(f"{fault}, so it gets no trials. {remedy}.")

    def close(self) -> None:
        self._demand.close()

    def _usable_workers(self) -> int:
        return self.resources.workers([node for key, node in cluster_nodes().items() if key not in self.excluded])


def _name(node_id: str) -> str:
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    return f"{node['NodeManagerAddress']} ({node['NodeManagerHostname']})"
