"""Tune scripts under `hpo run`, on a real Ray, with the same script under plain Tune as the reference."""

import json
from collections import Counter
from pathlib import Path

import pytest

import hpo
from tests.support.scripts import ScriptAt, results

FUNCTION = """
import json, os, pathlib, tempfile
import ray
from ray import tune

net = {"weight": 0.0}


def fit(config, data):
    start, name = 0, f"{config['net']['rate']}"
    if config["net"]["rate"] != 0.4 and (checkpoint := tune.get_checkpoint()):
        start, net["weight"] = json.loads(pathlib.Path(checkpoint.path, "state").read_text())
    for epoch in range(start + 1, 5):
        maybe_die(f"{name} {epoch}")
        net["weight"] += config["net"]["rate"] * config["by_class"][0] * sum(config["shape"]) * ray.get(data[0])
        pathlib.Path("model.txt").write_text(name)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "state").write_text(json.dumps([epoch, net["weight"]]))
            tune.report({"score": net["weight"]}, checkpoint=tune.Checkpoint.from_directory(folder))


space = {"net": {"rate": tune.grid_search([0.3, 0.4, 0.1])}, "shape": tune.choice([(1, 2)]), "by_class": {0: 1}}
scheduler = tune.schedulers.ASHAScheduler(metric="score", mode="max", grace_period=2, reduction_factor=2)
tuner = tune.Tuner(
    tune.with_parameters(fit, data=[ray.put(1)]),
    param_space=space,
    tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=1),
)
grid = tuner.fit()
for result in grid:
    print("RESULT", result.config, result.metrics["training_iteration"], list(result.metrics_dataframe["score"]))
print("RESULT", pathlib.Path(grid.get_best_result("score", "max").checkpoint.path, "state").read_text())
"""
CLASS = """
import os
from ray import tune
from ray.tune.search.optuna import OptunaSearch


class Steps(tune.Trainable):
    def step(self):
        maybe_die(round(self.config["x"], 3))
        return {"other": 1, "loss": self.config["x"] / (self.config["x"] < 0.9), "done": True}

    def reset_config(self, config):
        return True


analysis = tune.run(
    Steps,
    config={"x": tune.uniform(0, 1)},
    search_alg=OptunaSearch(metric="loss", mode="min", seed=0, points_to_evaluate=[{"x": 0.95}, {"x": 0.5}]),
    num_samples=4,
    max_concurrent_trials=1,
    reuse_actors=True,
    raise_on_failed_trial=False,
)
print("RESULT", [(trial.status, trial.config["x"]) for trial in analysis.trials])
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Killed in a trial that loads its checkpoints, and in one that saves them but never asks for one."""
    script = ScriptAt(tmp_path_factory.mktemp("hpo"), FUNCTION)
    script.kill_at("0.3 3")
    script.kill_at("0.4 3")
    script.done = script.run()
    return script


def test_a_killed_script_prints_what_it_prints_alone_and_repeats_only_what_it_must(killed, tmp_path):
    alone = ScriptAt(tmp_path, FUNCTION)
    expected = results(alone.run_alone(uses_ray=True).stdout)
    assert results(killed.done.stdout) == results(killed.run().stdout) == expected
    assert Counter(killed.moments()) - Counter(alone.moments()) == dict.fromkeys(
        ["0.3 3", "0.4 1", "0.4 2", "0.4 3"], 1
    )


def test_its_sweep_has_the_curves_the_winner_its_checkpoint_and_its_files(killed):
    sweep = hpo.open_sweep(killed.sweep)
    assert [(trial.params["net/rate"], len(trial.history)) for trial in sweep.trials] == [(0.3, 4), (0.4, 4), (0.1, 2)]
    assert (sweep.state, sweep.metric, sweep.best.number) == ("finished", "score", 1)
    assert json.loads(Path(sweep.best.checkpoint, "state").read_text()) == [4, sweep.best.value]
    assert Path(sweep.best.files, "model.txt").read_text() == "0.4"


def test_a_searcher_goes_on_where_it_was_and_a_failed_trial_stays_failed(tmp_path):
    alone, script = (ScriptAt(tmp_path / name, CLASS) for name in ("alone", "hpo"))
    expected = results(alone.run_alone(uses_ray=True).stdout)
    script.kill_at(alone.moments()[2])
    assert results(script.run().stdout) == expected
    trials = hpo.open_sweep(script.sweep).trials
    assert [trial.state for trial in trials] == ["failed", "completed", "completed", "completed"]
    assert "ZeroDivisionError" in trials[0].error


def test_a_metric_that_is_named_only_afterwards_ranks_the_sweep_and_missing_gpus_are_refused(tmp_path):
    script = ScriptAt(
        tmp_path,
        """
        import os, ray
        from ray import tune
        ray.init(num_cpus=2, num_gpus=0)
        os.environ["LATE"] = "1"
        fit = lambda config: {"loss": config["x"], "score": config["x"] * int(os.environ["LATE"])}
        tune.Tuner(fit, param_space={"x": tune.grid_search([1, 2])}).fit().get_best_result("score", "max")
        try:
            tune.Tuner(tune.with_resources(fit, {"gpu": 1})).fit()
        except Exception:
            print("RESULT the script took hpo's error for its own")
        """,
    )
    assert "Each trial asks for 1 GPU, and there is only 0" in script.run(code=2).stderr
    sweep = hpo.open_sweep(script.sweep)
    assert (sweep.metric, sweep.best.value, sweep.warnings) == ("score", 2, [])
