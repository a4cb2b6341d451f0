"""Sweeps on a cluster that starts with no workers. HPO_TEST_AUTOSCALER=1 tests Ray's older autoscaler."""

import os

import pytest

from hpo import open_sweep
from tests.support.autoscaling import autoscaling_cluster
from tests.support.processes import wait_for
from tests.support.sweeps import function_sweep, small_folder, witnessed_sweep

MEETS_ANOTHER_NODE = """\
import os, pathlib, time
from ray import tune


def train(config):
    home = pathlib.Path(config["journal"]).parent
    (home / f"{os.environ['RAY_CLOUD_INSTANCE_ID']}.node").touch()
    while len(list(home.glob("*.node"))) < 2:
        time.sleep(0.1)
    for _ in range(3):
        tune.report({"loss": config["lr"], "threads": os.environ["OMP_NUM_THREADS"], "clock": time.time()})
"""


@pytest.fixture(scope="module")
def cluster():
    with autoscaling_cluster(int(os.environ.get("HPO_TEST_AUTOSCALER", 2))) as cluster:
        yield cluster


def test_gpu_nodes_are_asked_for_used_and_released_and_their_clocks_do_not_matter(cluster, tmp_path):
    cluster.offer({"CPU": 2, "GPU": 1}, nodes=2)
    (tmp_path / "train.py").write_text(MEETS_ANOTHER_NODE)
    sections = {"budget": {"trials": 4, "time": "10m"}, "search": {"early_stopping": "none"}}
    sweep = function_sweep(tmp_path, "", {"epochs": 3}, train="train.py:train", **sections)
    with cluster.run(sweep | {"resources": {"max_concurrent": 3}}, tmp_path, gpu_patience=60) as driver:
        assert driver.process.wait(240) == 0, driver.log.read_text()
        with cluster.measure_hardware(tmp_path) as starter:
            assert starter.process.wait(120) == 0, starter.log.read_text()
    assert "has_gpu=True" in starter.log.read_text(), "the starter plans for the workers, and not for the head"
    assert "Waiting for the autoscaler to start a node with 1 GPU" in driver.log.read_text()
    assert len(list(tmp_path.glob("*.node"))) == 2, "it asked for three, and took the two that there were"

    trials = open_sweep(tmp_path / "own").trials
    assert [(trial.state, len(trial.history)) for trial in trials] == [("completed", 3)] * 4
    assert trials[0].history[0]["clock"] > driver.log.stat().st_mtime + 3000
    assert {result["threads"] for trial in trials for result in trial.history} == {"2"}
    wait_for(lambda: cluster.launched_nodes() == 0, pause=0.5)


def test_without_gpus_to_give_it_takes_cpus_and_a_late_node_without_the_images_gets_no_trials(cluster, tmp_path):
    cluster.offer({"CPU": 1}, nodes=1)
    (gate := tmp_path / "gate").write_text("0")
    too_large_to_ship = {"path": str(small_folder()), "image_size": 600}
    sweep = witnessed_sweep(tmp_path, {"epochs": 1, "image_size": 28}, data=too_large_to_ship)
    with cluster.run(sweep, tmp_path, gpu_patience=1) as driver:
        driver.wait_until((tmp_path / "evidence.jsonl").exists)
        with cluster.join_by_hand("127.0.0.3", hidden=os.environ["HPO_CACHE"]):
            driver.wait_until(lambda: "The node 127.0.0.3" in driver.log.read_text())
            gate.unlink()
            assert driver.process.wait(240) == 0, driver.log.read_text()
    said = driver.log.read_text()
    assert "no GPU found, so on the CPUs" in said
    warnings = [line for line in said.splitlines() if line.startswith("warning: ") and "other shots" not in line]
    assert len(warnings) == said.count("The node 127.0.0.3") == 1, said
    assert [trial.state for trial in open_sweep(tmp_path / "small").trials] == ["completed"] * 4
