"""The workers that a sweep will have, and how fast one of them runs a real backbone."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpo.config.document import document_of
from hpo.config.settings import Resources, Settings
from hpo.core.errors import DeviceError

if TYPE_CHECKING:
    from hpo.engine.resources import Node

_CORES_FOR_A_TRIAL = 6
"""Each worker has at least this many. With one core each, most of a small machine would train trials that lose."""


@dataclass(frozen=True)
class Hardware:
    workers: int
    cores: float
    """Those that each worker reserves."""
    has_gpu: bool
    flops_per_second: float
    """That of one worker, in the precision that it trains in."""
    test_flops_per_second: float
    """The same in fp32, in which the test is run."""

    def describe(self) -> str:
        number, unit = (self.workers, "GPU") if self.has_gpu else (self.workers * self.cores, "CPU core")
        return f"{number:g} {unit}{'s' * (number > 1)}"


def measure_hardware(settings: Settings, address: str | None, note: Callable[[str], None]) -> Hardware:
    """On the cluster that the sweep is to join, if there is one, and else on this machine."""
    from hpo.engine.resources import resolve_resources
    from hpo.engine.survey import surveying

    document = document_of({"resources": settings.resources.model_dump(exclude_unset=True)})
    with surveying(address, settings, document, note) as survey:
        resources = resolve_resources(_with_cores(settings.resources, survey.nodes), survey.nodes, document)
        if survey.run_on_a_worker:
            speeds = survey.run_on_a_worker(_time_here, resources)
        else:
            speeds = (_time_in_another_process if resources.gpus else _time_here)(resources.cpus, resources.gpus)
    return Hardware(resources.workers(survey.nodes), resources.cpus, bool(resources.gpus), *speeds)


def _with_cores(asked: Resources, nodes: list["Node"]) -> Resources:
    """Divides the smallest node's cores among its trials, unless the user has, or trials get a GPU."""
    from hpo.engine.resources import TrialResources, has_default_gpu

    if asked.cpus_per_trial != "auto" or TrialResources.of(asked, has_gpu=has_default_gpu(nodes)).gpus:
        return asked
    cores = max(1, int(min(node["CPU"] for node in nodes if node.get("CPU"))))
    return asked.model_copy(update={"cpus_per_trial": cores // max(1, cores // _CORES_FOR_A_TRIAL)})


def _time_here(cpus: float, gpus: float) -> list[float]:
    from hpo.vision.starter.timing import time_backbone

    return time_backbone(cpus, gpus)


def _time_in_another_process(cpus: float, gpus: float) -> list[float]:
    """So that the driver holds none of the GPU's memory during the sweep."""
    command = [sys.executable, "-P", "-m", "hpo.vision.starter.timing", str(cpus), str(gpus)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired:
        raise DeviceError("Timing the GPU did not end within two minutes. `hpo doctor` checks it.") from None
    if done.returncode:
        raise DeviceError(done.stderr.strip() or f"Timing the GPU ended with exit code {done.returncode}.")
    return list(json.loads(done.stdout.splitlines()[-1]))
