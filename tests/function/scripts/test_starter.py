from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hpo.core.errors import InputError
from hpo.sweep.init import starter_file

TUNER = """
import argparse
from ray import tune
from ray.tune.schedulers import ASHAScheduler

WIDTHS = [2**power for power in range(3, 5)]

def train(config, data=None):
    ReduceLROnPlateau(mode="max")

def main(samples, length=8):
    space = {
        "optim": {"lr": tune.loguniform(1e-4, 1e-1), "betas": (0.9, 0.99)},
        "width": tune.grid_search(WIDTHS),
        "depth": tune.randint(1, 5),
        "steps": 2 if args.smoke_test else args.steps,
        "odd": tune.sample_from(lambda config: 1),
    }
    space["late"] = 1
    if args.smoke_test:
        length = 2
    wrapped = tune.with_resources(tune.with_parameters(train, data=load()), {"gpu": 2})
    scheduler = ASHAScheduler(metric="loss", mode="min", max_t=length)
    tune.Tuner(wrapped, param_space=space, tune_config=tune.TuneConfig(scheduler=scheduler, num_samples=5)).fit()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--smoke-test", action="store_true")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    main(5)
"""


def converted(path, text=None, *, warnings=None, **options):
    if text is not None:
        path.write_text(text)
    return YAML(typ="safe").load(starter_file(path, ([] if warnings is None else warnings).append, print, **options))


def test_a_tuner_inside_a_function_gives_its_trainable_space_metric_and_budget(tmp_path):
    assert converted(tmp_path / "job.py", TUNER, warnings=(warnings := [])) == {
        "name": "job",
        "train": f"{tmp_path}/job.py:train",
        "metric": {"name": "loss", "mode": "min"},
        "budget": {"trials": 10},
        "resources": {"gpus_per_trial": 2},
        "parameters": {
            "optim": {"lr": {"min": 1e-4, "max": 0.1, "log": True}, "betas": {"value": [0.9, 0.99]}},
            "width": {"grid_search": [8, 16]},
            "depth": {"min": 1, "max": 4, "type": "int"},
            "steps": 100,
            "epochs": 8,
        },
    }
    assert [
        text in warning
        for text, warning in zip(("passes data", "later change", "`odd` is left"), warnings, strict=True)
    ] == [True] * 3


def test_a_space_that_only_running_the_script_gives_is_named(tmp_path):
    text = "from lib import Net, make\nSPACE = make()\ntune.run(Net, config=SPACE, metric='r', mode='max')"
    sweep = converted(tmp_path / "job.py", text, seconds=60)
    assert (sweep["train"], sweep["parameters"]) == (f"{tmp_path}/job.py:Net", f"{tmp_path}/job.py:SPACE")
    assert sweep["budget"] == {"trials": 1, "time": 60}


def test_the_optuna_example_gives_the_sweep_file_beside_it():
    script = Path("examples/optuna_objective.py").absolute()
    sweep = converted(script)
    assert (sweep["train"], sweep["metric"]["mode"], sweep["budget"]) == (f"{script}:objective", "max", {"trials": 30})
    assert "parameters" not in sweep


@pytest.mark.parametrize(
    ("arguments", "modes"),
    [("", "min"), ("direction=StudyDirection.MAXIMIZE", "max"), ("directions=['maximize', 'minimize']", "max min")],
)
def test_a_study_gives_its_directions(tmp_path, arguments, modes):
    text = f"def f(trial): ...\noptuna.create_study({arguments}).optimize(f, 7, timeout=60)"
    sweep = converted(tmp_path / "job.py", text)
    metrics = sweep["metric"] if isinstance(sweep["metric"], list) else [sweep["metric"]]
    assert ([metric["mode"] for metric in metrics], sweep["budget"]) == (modes.split(), {"trials": 7, "time": 60})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print(1)", "calls none of tune.Tuner, tune.run and study.optimize"),
        ("def (", "not valid Python"),
        ("optuna.create_study().optimize(lambda trial: f(trial, 1))", "has no name at the top level"),
        ("def f(trial): ...\noptuna.create_study(direction=mode()).optimize(f)", "write the study's direction"),
        ("def f(config): ...\ntune.Tuner(f, param_space=make())", "not a dict that is written out"),
    ],
)
def test_a_script_that_does_not_tell_is_refused_with_the_way_out(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        converted(tmp_path / "job.py", text)


def test_the_script_is_never_run(tmp_path):
    call = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    converted(tmp_path / "job.py", f"def f(config): ...\ntune.Tuner(f, param_space={{'a': {call}, 'b': 9**9**9}})")
    assert not (tmp_path / "ran").exists()
