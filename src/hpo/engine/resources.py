"""How many trials the machines can run at once, and with what."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray

from hpo.config.document import Document
from hpo.config.settings import Resources
from hpo.engine.compat import detect_resources

Node = Mapping[str, float]
"""A node's resources, such as {"CPU": 8, "GPU": 2}."""


def this_machine() -> list[Node]:
    """What Ray would find here, without starting it."""
    return [detect_resources()]


def cluster_nodes() -> dict[str, Node]:
    """The living nodes, by id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def has_default_gpu(nodes: Sequence[Node]) -> bool:
    """Whether `gpus_per_trial: auto` takes a GPU. Ray also counts a Mac's, which is used only on request."""
    return any(node.get("GPU") for node in nodes) and platform.system() != "Darwin"


@dataclass(frozen=True)
class TrialResources:
    """The cores and GPUs that Ray reserves for each trial."""

    cpus: float
    gpus: float
    max_concurrent: int | None
    shares_spare_cores: bool

    @classmethod
    def of(cls, asked: Resources, *, has_gpu: bool) -> "TrialResources":
        gpus = float(has_gpu) if asked.gpus_per_trial == "auto" else asked.gpus_per_trial
        if asked.cpus_per_trial == "auto":
            return cls(1, gpus, asked.max_concurrent, shares_spare_cores=bool(gpus))
        return cls(asked.cpus_per_trial, gpus, asked.max_concurrent, shares_spare_cores=False)

    def fits(self, node: Node) -> int:
        """How many trials the node can run at once."""
        if self.gpus > 1:
            by_gpus = node.get("GPU", 0) // self.gpus
        else:
            by_gpus = node.get("GPU", 0) * math.floor(1 / self.gpus + 1e-9) if self.gpus else math.inf
        return math.floor(min(node.get("CPU", 0) / self.cpus + 1e-9, by_gpus))

    def workers(self, nodes: Sequence[Node]) -> int:
        room = sum(map(self.fits, nodes))
        return min(room, self.max_concurrent or room)

    def cores_on(self, node: Node) -> float:
        """The cores that a trial uses on this node. Spare ones are not reserved, so that smaller nodes can join."""
        return node["CPU"] // self.workers([node]) if self.shares_spare_cores else self.cpus

    def describe(self, nodes: Sequence[Node]) -> str:
        counts = [self.cores_on(node) for node in nodes if self.fits(node)] or [self.cpus]
        cores = f"{min(counts):g} to " * (min(counts) < max(counts)) + describe_cores(max(counts))
        at_once = f"{self.workers(nodes)} at a time"
        if self.gpus > 1:
            return f"{at_once}, each on {self.gpus:g} GPUs with {cores}"
        if self.gpus:
            return f"{at_once}, each on {'its own' if self.gpus == 1 else f'{self.gpus:g} of a'} GPU with {cores}"
        on_cpus = f"on the CPUs: {at_once}, with {cores} each"
        if not any(node.get("GPU") for node in nodes):
            return f"no GPU found, so {on_cpus}"
        return on_cpus if has_default_gpu(nodes) else f"{on_cpus}. For Apple's GPU, set resources.gpus_per_trial to 1"


def describe_cores(count: float) -> str:
    return f"{count:g} CPU core{'s' * (count != 1)}"


def resolve_resources(asked: Resources, nodes: Sequence[Node], document: Document) -> TrialResources:
    """Refuses a request that no node can meet, since Ray would wait for it for ever."""
    resources = TrialResources.of(asked, has_gpu=has_default_gpu(nodes))
    if resources.gpus and not any(node.get("GPU") for node in nodes):
        message = f"Each trial asks for {resources.gpus:g} GPU, and there is none. Set it to auto or 0 to use the CPUs."
        raise document.error(("resources", "gpus_per_trial"), message)
    if resources.gpus > (most_gpus := max((node.get("GPU", 0) for node in nodes), default=0)):
        message = f"Each trial asks for {resources.gpus:g} GPUs, and no machine has more than {most_gpus:g}. Lower it."
        raise document.error(("resources", "gpus_per_trial"), message)
    if not resources.workers(nodes):
        most = max((node.get("CPU", 0) for node in nodes if node.get("GPU") or not resources.gpus), default=0)
        message = f"Each trial asks for {resources.cpus:g} cores, and no machine offers more than {most:g}. Lower it."
        raise document.error(("resources", "cpus_per_trial"), message)
    return resources
