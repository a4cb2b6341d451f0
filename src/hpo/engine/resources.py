"""How many trials the machines can run at once, and with what."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo.config.document import Document
from hpo.config.settings import Resources
from hpo.core.errors import InputError
from hpo.engine.compat import detect_resources

Node = Mapping[str, float]
"""A node's resources, such as {"CPU": 8, "GPU": 2}."""


def this_machine() -> list[Node]:
    """What Ray would find here, without starting it."""
    return [detect_resources()]


def cluster_nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@dataclass(frozen=True)
class TrialResources:
    """The cores and GPUs that each trial gets."""

    cpus: float
    gpus: float
    max_concurrent: int | None

    def fits(self, node: Node) -> int:
        """How many trials the node can run at once."""
        by_gpus = node.get("GPU", 0) * math.floor(1 / self.gpus + 1e-9) if self.gpus else math.inf
        return math.floor(min(node.get("CPU", 0) / self.cpus + 1e-9, by_gpus))

    def workers(self, nodes: Sequence[Node]) -> int:
        room = sum(map(self.fits, nodes))
        return min(room, self.max_concurrent or room)

    def describe(self, nodes: Sequence[Node]) -> str:
        cores = f"{self.cpus:g} CPU core{'s' * (self.cpus != 1)}"
        at_once = f"{self.workers(nodes)} at a time"
        if self.gpus:
            return f"{at_once}, each on {'its own' if self.gpus == 1 else f'{self.gpus:g} of a'} GPU with {cores}"
        no_gpu = "" if any(node.get("GPU") for node in nodes) else "no GPU found, so "
        return f"{no_gpu}on the CPUs: {at_once}, with {cores} each"


def resolve_resources(asked: Resources, nodes: Sequence[Node], document: Document) -> TrialResources:
    """Refuses a request that no node can meet, since Ray would wait for it for ever."""
    if not any(node.get("CPU") for node in nodes):
        raise InputError("No node of the cluster offers cores for trials. Start a worker, then try again.")
    has_gpu = any(node.get("GPU") for node in nodes)
    gpus = float(has_gpu) if asked.gpus_per_trial == "auto" else asked.gpus_per_trial
    if gpus and not has_gpu:
        message = f"Each trial asks for {gpus:g} GPU, and there is none. Set it to auto or 0 to use the CPUs."
        raise document.error(("resources", "gpus_per_trial"), message)
    trial_resources = TrialResources(asked.cpus_per_trial, gpus, asked.max_concurrent)
    if not trial_resources.workers(nodes):
        most = max((node.get("CPU", 0) for node in nodes if node.get("GPU") or not gpus), default=0)
        message = f"Each trial asks for {asked.cpus_per_trial:g} cores, and the largest machine has {most:g}. Lower it."
        raise document.error(("resources", "cpus_per_trial"), message)
    return trial_resources


class RayCluster:
    """Answers a task's questions about the cluster that the sweep has joined."""

    def __init__(self, resources: TrialResources) -> None:
        self._resources = resources
        self._nodes = [node for node in ray.nodes() if node["Alive"]]

    def object_store_bytes(self) -> float:
        return float(min(node["Resources"]["object_store_memory"] for node in self._nodes))

    def node_without(self, path: Path) -> str | None:
        def exists(path: Path) -> bool:
            return path.exists()

        look = ray.remote(num_cpus=0)(exists)
        for node in (node for node in self._nodes if self._resources.fits(node["Resources"])):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            if not ray.get(look.options(scheduling_strategy=there).remote(path)):
                return f"{node['NodeManagerAddress']} ({node['NodeManagerHostname']})"
        return None
