"""Optuna objectives, through the real runner."""

import json
import re
import statistics

import pytest

import hpo
from hpo.core.errors import InputError
from tests.support.sweeps import Notes, run_here, script_sweep

pytestmark = pytest.mark.usefixtures("trusted_import")


def test_it_draws_its_own_values_and_the_sampler_learns_from_all_trials(tmp_path, noted):
    sweep = run_here(script_sweep("conditional", budget={"trials": 40}), tmp_path)
    assert [trial.params for trial in sweep.trials] == [params for _, what, params in noted() if what == "all"]
    for trial in sweep.trials:
        x = trial.params["x"]
        assert ("offset" in trial.params) == (trial.params["shape"] == "abs")
        assert (trial.value, trial.user_attrs) == ((x - 2) ** 2 + trial.params.get("offset", 3), {"square": x * x})
    # Half of all random draws are further than 5 from the optimum.
    assert statistics.median(abs(trial.params["x"] - 2) for trial in sweep.trials[20:]) < 3.5
    assert sweep.snapshot.record.varied == ["x", "shape", "offset"]
    assert sweep.to_optuna().best_trial.user_attrs["square"] == sweep.best.params["x"] ** 2


def test_a_trial_that_is_killed_runs_again_with_the_values_that_it_had_drawn(tmp_path, noted):
    for seed, moment in enumerate(("all", "x")):
        (tmp_path / "kill").write_text(json.dumps([11, moment]))
        with pytest.raises(GeneratorExit):
            run_here(script_sweep("conditional", search={"seed": seed}), tmp_path)
    sweep = run_here(script_sweep("conditional", search={"sampler": "random"}), tmp_path)
    assert [value for number, what, value in noted() if (number, what) == (11, "all")] == [sweep.trials[11].params] * 2
    assert [trial.state for trial in sweep.trials] == ["completed"] * 12


@pytest.mark.parametrize("budget", [{"trials": 20}, {"trials": 20, "time": 1000}])
def test_poor_trials_are_pruned_and_only_a_returned_value_is_a_score_that_wins(tmp_path, budget):
    sweep = run_here(script_sweep("pruning", budget=budget, search={"sampler": "random"}), tmp_path)
    finished = []
    for trial in sweep.trials:
        is_poor = len(finished) >= 5 and trial.params["x"] > statistics.median(finished)
        assert (trial.state, len(trial.history)) == (("stopped", 1) if is_poor else ("completed", 6))
        finished += [] if is_poor else [trial.value]
    assert len(finished) < 20
    assert sweep.best.value == sweep.best.params["x"] == min(finished) == sweep.to_rows()[0]["value"]


def test_without_early_stopping_nothing_is_pruned(tmp_path):
    sweep = run_here(script_sweep("pruning", search={"early_stopping": "none"}), tmp_path)
    assert {trial.state for trial in sweep.trials} == {"completed"}


def test_several_values_need_as_many_metrics_and_give_a_front(tmp_path):
    with pytest.raises(InputError, match=r"returned 2 value\(s\), and `metric` lists 1"):
        run_here(script_sweep("two_values"), tmp_path)
    metric = [{"name": "x", "mode": "min"}, {"name": "square", "mode": "min"}]
    sweep = run_here(script_sweep("two_values", metric=metric), tmp_path)
    assert {t.number for t in sweep.trials if t.value <= 0.5} <= {t.number for t in sweep.front}
    assert len(sweep.front) < len(sweep.trials)


@pytest.mark.parametrize("names", [["loss"], ["loss", "y"]], ids=["one objective", "a Pareto search"])
def test_the_sampler_learns_to_avoid_where_trials_diverge(tmp_path, names):
    """Random draws would put 30 of the last 50 there."""
    metric = [{"name": name, "mode": "min"} for name in names]
    sweep = run_here(script_sweep("failing_in_a_region", metric=metric, budget={"trials": 60}), tmp_path)
    assert sum(trial.state == "diverged" for trial in sweep.trials[10:]) < 20


def test_a_trial_that_violates_a_constraint_cannot_win(tmp_path):
    sweep = run_here(script_sweep("constrained"), tmp_path)
    assert min(t.value for t in sweep.trials) < sweep.best.value == min(t.value for t in sweep.trials if t.value >= 0.5)


def test_listed_added_and_repeated_trials_get_their_values(tmp_path, noted):
    sweep = script_sweep("conditional", budget={"trials": 3}, search={"points_to_evaluate": [{"x": 2, "typo": 1}]})
    folder = run_here(sweep, tmp_path, notes=(notes := Notes())).folder
    assert "Trial 0 was given typo, which the objective did not ask for" in notes
    hpo.add(folder, {"x": 3.5})
    done = run_here(sweep | {"confirm": {"top": 1, "seeds": 2}}, tmp_path)
    assert [done.trials[number].params["x"] for number in (0, 3)] == [2, 3.5]
    assert [replica["value"] for replica in done.to_json()["replicas"]] == [done.best.value] * 2


def test_after_an_edit_to_its_ranges_it_goes_on(tmp_path):
    def run(choices, trials, **keys):
        text = f"def objective(trial):\n    return trial.suggest_categorical('n', {choices})\n"
        (tmp_path / "edited.py").write_text(text)
        sweep = script_sweep("", train=f"{tmp_path}/edited.py:objective", budget={"trials": trials}, **keys)
        return run_here(sweep, tmp_path)

    run([3, 4, 5], 12)
    with pytest.raises(InputError, match="has changed") as refusal:
        run([1, 3], 18)
    sweep = run([1, 3], 18, accept_code=re.search(r"accept_code=(\w+)", str(refusal.value))[1])
    assert {trial.value for trial in sweep.trials[12:]} <= {1, 3}
    assert sweep.best.value == 1


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"search": {"sampler": "grid"}}, "search.sampler: .* one of: auto, tpe, gp, random"),
        ({"search": {"early_stopping": "asha"}}, "pruned by the median"),
        ({"search": {"warm_start": "earlier"}}, "points_to_evaluate instead"),
        ({"constraints": "x > 1"}, "trial.set_constraint"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        run_here(script_sweep("conditional", **sections), tmp_path)


def test_a_trial_may_be_copied_report_infinity_and_ask_its_study_to_stop(tmp_path):
    sweep = run_here(script_sweep("unruly", budget={"trials": 2}), tmp_path, notes=(notes := Notes()))
    assert [trial.value for trial in sweep.trials] == [trial.params["x"] for trial in sweep.trials]
    assert "study.stop() does not end a sweep" in notes
    with pytest.raises(InputError, match="The objective draws x from 0 to 1, and not 2"):
        hpo.add(sweep, {"x": 2})
