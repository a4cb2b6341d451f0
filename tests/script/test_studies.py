"""Optuna scripts under `hpo run`, with the same script under plain Python as the reference."""

import re
from collections import Counter

import pytest

import hpo
from hpo.storage.ledger import Ledger
from tests.support.processes import wait_for
from tests.support.scripts import ScriptAt, results
from tests.support.tracking import Mirrored, send

OBJECTIVE = """
import random, sys
import numpy as np, optuna

np.random.seed(1)
seen, best = [], None


class Wide: ...


def objective(trial, offset=0):
    global best
    x = trial.suggest_float("x", 0, 1)
    for step in range(3):
        trial.report(x + step, step)
        if step == 0:
            maybe_die(trial.number)
        if trial.should_prune():
            raise optuna.TrialPruned
    trial.suggest_categorical("shape", SHAPES)
    trial.study.set_user_attr("latest", trial.number)
    value = float("inf") if x > 0.9 else x + np.random.rand() / 100 + offset
    seen.append(trial.number)
    best = min(best or 9, value)
    trial.set_user_attr("size", (1, 2))
    return value


def show(study):
    print("RESULT", [(t.number, t.state.name, t.params, t.values, t.user_attrs) for t in study.trials])
    print("RESULT", seen, best, np.random.rand(), study.user_attrs)


SHAPES = ["flat", "deep"]
sampler = optuna.samplers.TPESampler(seed=3, n_startup_trials=4)
"""
LAUNCHES = {
    "a closure, with tuples and classes as choices": """
SHAPES = [(1, 2), Wide]
sampler = optuna.samplers.TPESampler(seed=3, n_startup_trials=4, constant_liar=False)
def main(offset):
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({"x": 0.5})
    study.enqueue_trial({"x": 0.25})
    study.optimize(lambda trial: objective(trial, offset), n_trials=14)
    show(study)
main(3)
""",
    "a database, and a study that must not exist yet": """
study = optuna.create_study(sampler=sampler, storage="sqlite:///own.db", study_name="own", direction="maximize")
study.enqueue_trial({"x": 0.5})
study.optimize(objective, n_trials=12)
show(optuna.load_study(study_name="own", storage="sqlite:///own.db"))
""",
    "a callback with a state, which stops the study": """
class Patience:
    calls = 0
    def __call__(self, study, trial):
        self.calls += 1
        if self.calls == 11:
            study.stop()
study = optuna.create_study(sampler=sampler)
study.optimize(objective, callbacks=[Patience()])
show(study)
""",
    "a callback that raises to end the search": """
def enough(study, trial):
    if len(study.trials) == 10:
        raise StopIteration
study = optuna.create_study(sampler=sampler)
try:
    study.optimize(objective, n_trials=99, callbacks=[enough])
except StopIteration:
    show(study)
""",
    "a loop of calls, and a second study on a grid": """
study = optuna.create_study(sampler=sampler)
try:
    study.optimize(lambda trial: 1 / 0)
except ZeroDivisionError:
    print("RESULT caught")
study.optimize(lambda trial: 0.5, n_trials=0)
for _ in range(4):
    study.optimize(objective, n_trials=3)
    show(study)
grid = optuna.create_study(sampler=optuna.samplers.GridSampler({"n": [1, 2, 3]}), directions=["minimize", "maximize"])
grid.optimize(lambda trial: [trial.suggest_int("n", 1, 3)] * 2)
show(grid)
""",
}
SIMPLE = """
import sys, optuna
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    maybe_die(trial.number)
    return x
study = optuna.create_study()
study.optimize(objective, n_trials=int((sys.argv[1:] or [3])[0]))
print("RESULT", len(study.trials))
"""


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_script_prints_what_it_prints_alone_however_often_it_is_killed(tmp_path, launch):
    alone, script = (ScriptAt(tmp_path / name, OBJECTIVE + LAUNCHES[launch]) for name in ("alone", "hpo"))
    expected = alone.run_alone().stdout
    script.kill_at(1)
    script.kill_at(7)
    assert (continued := script.run()).stdout == expected
    assert "warning:" not in continued.stderr
    assert script.run().stdout == expected
    assert Counter(script.moments()) - Counter(alone.moments()) == {"1": 1, "7": 1}


def test_a_search_is_a_sweep_with_a_report_and_runs_in_mlflow_beside_the_scripts_own(tmp_path):
    script = ScriptAt(
        tmp_path,
        """
        import mlflow, optuna
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            with mlflow.start_run():
                maybe_die(trial.number)
            return x
        mlflow.set_tracking_uri("sqlite:///mine.db")
        study = optuna.create_study(direction="maximize")
        study.optimize(objective, n_trials=5)
        print("RESULT", len(mlflow.search_runs()), study.best_trial.number, study.best_value)
        for _ in range(2):
            optuna.create_study().optimize(lambda trial: 1, n_trials=1)
        """,
    )
    script.kill_at(2)
    done, sweep = script.run(publishes=True), hpo.open_sweep(script.sweep)
    assert results(done.stdout) == [f"5 {sweep.best.number} {sweep.best.value}"]
    assert f"Winner      trial {sweep.best.number}" in done.stderr
    assert f"Trial {sweep.best.number} won" in (script.sweep / "report.html").read_text()
    for folder in (script.sweep, *(script.sweep.with_name(f"train-{number}") for number in (2, 3))):
        Mirrored(folder).assert_matches_ledger(metrics=("value",))
        assert (folder / "report.html").exists() and hpo.open_sweep(folder).best.mlflow_run_id


def test_the_mirrors_warning_about_a_sweep_that_has_already_ended_is_shown(tmp_path):
    script = ScriptAt(
        tmp_path,
        """
        import optuna
        for _ in range(2):
            optuna.create_study().optimize(lambda trial: 1, n_trials=1)
        """,
    )
    script.run()
    send(second := script.sweep.with_name("train-2"))
    mirrored = Mirrored(second)
    mirrored.client.delete_run(mirrored.parent.info.run_id)
    assert script.run(publishes=True).stderr.count("this sweep's run in it was deleted") == 1


def test_other_arguments_are_another_sweep_and_an_edit_has_to_be_accepted(tmp_path):
    script = ScriptAt(tmp_path, SIMPLE)
    assert [results(script.run(*arguments).stdout) for arguments in ((), ("--", "2"))] == [["3"], ["2"]]
    assert len(list(tmp_path.glob("runs/train*"))) == 2
    assert "is that of train.py." in script.run("--set", "name=train", "--", "2", code=2).stderr
    script = ScriptAt(tmp_path, SIMPLE.replace("[3]", "[5]"))
    (accept,) = re.findall(r"accept_code=\w+", script.run(code=2).stderr)
    assert results(script.run("--set", accept).stdout) == ["5"]
    assert script.moments()[5:] == ["3", "4"]


def test_a_script_that_fails_exits_as_under_python_and_tries_that_trial_again(tmp_path):
    script = ScriptAt(tmp_path, SIMPLE.replace("return x", "return x / (trial.number != 1 or 'FIXED' in _os.environ)"))
    assert "ZeroDivisionError" in script.run(code=1).stderr
    assert [trial.state for trial in hpo.open_sweep(script.sweep).trials] == ["completed", "failed"]
    assert results(script.run(FIXED="1").stdout) == ["3"]
    assert [trial.state for trial in hpo.open_sweep(script.sweep).trials] == ["completed"] * 3


def test_what_a_continued_run_cannot_make_the_same_is_named(tmp_path):
    text = SIMPLE.replace("    return x", "    global log\n    log = open('log', 'w')\n    return x * SCALE")
    script = ScriptAt(tmp_path, "SCALE = int(_os.environ['SCALE'])\n" + text)
    script.run(SCALE="1")
    said = script.run(SCALE="2").stderr
    assert "other values for SCALE" in said
    assert "did to log could not be saved" in said


def test_a_script_without_a_search_and_a_setting_that_is_the_scripts_own_are_explained(tmp_path):
    script = ScriptAt(tmp_path, "print('RESULT', __name__)")
    assert "command: python train.py ${args}" in (done := script.run()).stderr
    assert (results(done.stdout), list(tmp_path.glob("runs/*"))) == (["__main__"], [])
    assert "the script decides this" in script.run("--set", "search.sampler=gp", code=2).stderr


def test_no_gpus_for_a_trial_hides_them_from_the_script(tmp_path):
    script = ScriptAt(tmp_path, "print('RESULT', [_os.environ['CUDA_VISIBLE_DEVICES']])")
    assert results(script.run("--set", "resources.gpus_per_trial=0", CUDA_VISIBLE_DEVICES="0,1").stdout) == ["['']"]


def test_a_running_study_takes_orders(tmp_path):
    script = ScriptAt(
        tmp_path,
        """
        import itertools, time, optuna
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            for step in itertools.count() if x != 0.5 else ():
                trial.report(x, step)
                time.sleep(0.05)
            return x
        optuna.create_study().optimize(objective, n_trials=2)
        """,
    )

    def states():
        return [trial.state for trial in hpo.open_sweep(script.sweep).trials if trial.history]

    process = script.start()
    try:
        wait_for(lambda: Ledger(script.sweep).trials and states() == ["running"])
        hpo.add(script.sweep, {"x": 0.5})
        hpo.stop(script.sweep, trial=0)
        wait_for(lambda: states() == ["stopped", "completed", "running"])
        hpo.stop(script.sweep)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert (hpo.open_sweep(script.sweep).state, states()[2]) == ("interrupted", "paused")


def test_with_several_gpus_each_trial_gets_one_and_the_study_stays_the_scripts(tmp_path):
    script = ScriptAt(
        tmp_path,
        """
        import os, time, optuna
        scores = []
        def objective(trial):
            assert isinstance(trial, optuna.Trial) and os.environ["LATE"] == "set" and os.path.exists("train.py")
            x = trial.suggest_categorical("shape", [(1, 2), (3, 4)])[0] + trial.suggest_float("x", 0, 1)
            trial.set_user_attr("gpu", os.environ["CUDA_VISIBLE_DEVICES"])
            if trial.number == 2 and not os.path.exists("died"):
                open("died", "w")
                os._exit(1)
            if trial.number == 3:
                raise optuna.TrialPruned
            if trial.number >= 7:
                study.stop()
            scores.append(x)
            return x
        os.environ["LATE"] = "set"
        study = optuna.create_study()
        study.optimize(objective, n_trials=500)
        gpus = sorted({t.user_attrs["gpu"] for t in study.trials})
        print("RESULT", gpus, [t.state.name[0] for t in study.trials[:7]])
        print("RESULT", len(study.trials) < 500)
        """,
    )
    done = script.run(RAY_OVERRIDE_RESOURCES='{"GPU": 2, "CPU": 2}')
    assert results(done.stdout) == [f"['0', '1'] {list('CCCPCCC')}", "True"]
    for said in ("2 at a time, each on its own GPU", "Trials overlap", "trial 2 died", "The objective changes scores"):
        assert said in done.stderr
