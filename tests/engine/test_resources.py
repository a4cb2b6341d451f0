import pytest

from hpo.core.errors import InputError
from hpo.engine.resources import resolve_resources
from hpo.sweep.plan import read_sweep

HEAD = {"memory": 1e9}


def allotted(nodes, **resources):
    document, settings = read_sweep({"data": {"dataset": "mnist"}, "parameters": {}, "resources": resources}, ())
    return resolve_resources(settings.resources, nodes, document)


def test_a_head_without_workers_says_to_start_one():
    with pytest.raises(InputError, match="Start a worker"):
        allotted([HEAD])


def test_shares_of_gpus_are_counted_node_by_node():
    nodes = [HEAD, {"CPU": 16, "GPU": 2}, {"CPU": 3, "GPU": 1}, {"CPU": 8}]
    assert allotted(nodes, gpus_per_trial=0.25).workers(nodes) == 8 + 3
