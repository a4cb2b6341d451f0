import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"lr": 10 ** rng.uniform(-5, -1, 100), "model": rng.choice(list("abc"), 100)})
    quality = 0.9 - (np.log10(frame["lr"]) + 3) ** 2 / 10 - 0.1 * (frame["model"] != "b")
    curves = {f"acc_{epoch}": quality * epoch / (epoch + 1) for epoch in range(1, 13)}
    frame.assign(seconds_per_epoch=rng.uniform(1, 10, 100), **curves).to_csv(
        file := tmp_path / "toy.csv.gz", index=False
    )
    return file


def test_the_command_prints_the_speedup_over_the_better_stock_setting(table):
    command = [sys.executable, "-m", "experiments.search.replay", table, "--seeds", "3", "--json"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout)
    compute = {method: figure["mean"] for method, figure in summary["tables"]["toy"]["compute"].items()}
    stock = min(compute["grace_1_factor_4"], compute["grace_4_factor_3"])
    assert summary["speedup_over_stock"] == pytest.approx(stock / compute["ours"])
    assert compute["ours"] < compute["random"]


@pytest.mark.parametrize("workers", [1, 4])
def test_training_every_row_costs_as_many_trainings_as_there_are_rows(table, workers):
    from experiments.search.replaying.peers import Stock
    from experiments.search.replaying.simulation import simulate
    from experiments.search.replaying.table import read_table

    curves = read_table(table, 50)
    result = simulate(curves, Stock(curves, 0, 100, None), workers, budget=np.inf)
    assert (result.compute, result.share_ahead) == (pytest.approx(100), 0)


@pytest.mark.parametrize(("grace", "factor"), [(1, 4), (4, 3)])
def test_the_peer_stops_exactly_when_ray_does(grace, factor):
    from ray.tune.schedulers import ASHAScheduler

    from experiments.search.replaying.peers import StoppingRule

    ray = ASHAScheduler(metric="loss", mode="min", max_t=50, grace_period=grace, reduction_factor=factor)
    rule, rng = StoppingRule(grace, factor, 50), np.random.default_rng(0)
    for number in range(200):
        ray.on_trial_add(None, trial := SimpleNamespace(trial_id=str(number)))
        for step, loss in enumerate(rng.random(49), start=1):
            stopped = ray.on_trial_result(None, trial, {"training_iteration": step, "loss": loss}) == "STOP"
            assert rule.stops(step, loss) == stopped
            if stopped:
                break
