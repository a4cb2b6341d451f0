import platform
from pathlib import Path

import pytest

from hpo.engine.resources import resolve_resources, this_machine
from hpo.sweep.plan import read_sweep
from hpo.vision.starter.hardware import measure_hardware
from hpo.vision.starter.images import settings_for_images
from tests.support.devices import one_core

HEAD = {"memory": 1e9}


def allotted(nodes, **resources):
    document, settings = read_sweep({"data": {"dataset": "mnist"}, "parameters": {}, "resources": resources}, ())
    return resolve_resources(settings.resources, nodes, document)


def test_shares_of_gpus_are_counted_node_by_node():
    nodes = [HEAD, {"CPU": 16, "GPU": 2}, {"CPU": 3, "GPU": 1}, {"CPU": 8}]
    assert allotted(nodes, gpus_per_trial=0.25).workers(nodes) == 8 + 3


@pytest.mark.parametrize(
    ("resources", "description"),
    [
        ({}, "5 at a time, each on its own GPU with 3 to 8 CPU cores"),
        ({"gpus_per_trial": 0.5}, "10 at a time, each on 0.5 of a GPU with 1 to 4 CPU cores"),
        ({"max_concurrent": 2}, "2 at a time, each on its own GPU with 3 to 16 CPU cores"),
        ({"cpus_per_trial": 2}, "5 at a time, each on its own GPU with 2 CPU cores"),
        ({"gpus_per_trial": 0}, "on the CPUs: 35 at a time, with 1 CPU core each"),
    ],
)
def test_trials_on_gpus_share_the_spare_cores_of_their_own_node(resources, description):
    nodes = [HEAD, {"CPU": 32, "GPU": 4}, {"CPU": 3, "GPU": 1}]
    assert allotted(nodes, **resources).describe(nodes) == description


def test_a_mac_uses_all_its_cores_and_its_gpu_only_on_request(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 10, "GPU": 1}')  # As Ray reports Apple Silicon.
    mac = this_machine()
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert allotted(mac).describe(mac) == (
        "on the CPUs: 10 at a time, with 1 CPU core each. For Apple's GPU, set resources.gpus_per_trial to 1"
    )
    assert allotted(mac, gpus_per_trial=1).describe(mac) == "1 at a time, each on its own GPU with 10 CPU cores"
    assert measure_hardware(settings_for_images(Path("photos"), ()), None, print).describe() == "10 CPU cores"


def test_one_allowed_core_runs_one_trial():
    with one_core():
        nodes = this_machine()
    assert allotted(nodes, gpus_per_trial=0).workers(nodes) == 1
