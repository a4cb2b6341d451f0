from dataclasses import replace
from statistics import fmean, stdev

import pytest
from scipy.stats import binomtest

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import TrialState
from hpo.display.tables import print_summary
from hpo.storage.ledger import Ledger
from hpo.training import learner
from tests.support.invented import invented_trial
from tests.support.sweeps import find_model, run_here, small_sweep

CONFIRM = {"top": 2, "seeds": 3}


def close_race(**sections):
    """The candidates hardly differ, so luck has its say in who leads."""
    lr = {"min": 3e-3, "max": 3.3e-3}
    return small_sweep({"lr": lr, "epochs": 2, "batch_size": 42, "precision": "fp32"}, metric="val_loss", **sections)


def story(sweep):
    return [
        (trial.replica_of, trial.params, trial.seed, [epoch.metrics["val_loss"] for epoch in trial.history])
        for trial in Ledger(sweep.folder).trials
    ]


@pytest.fixture(scope="module")
def confirmed(tmp_path_factory):
    return run_here(close_race(confirm=CONFIRM), tmp_path_factory.mktemp("runs"))


def test_the_leaders_are_retrained_on_fresh_seeds_outside_the_budget(confirmed):
    trials = Ledger(confirmed.folder).trials
    leaders = sorted((trial for trial in confirmed.trials if trial.state == "completed"), key=lambda t: t.value)[:2]
    assert len(confirmed.trials) == 4
    assert [trial.replica_of for trial in trials[4:]] == [leader.number for leader in leaders for _ in range(3)]
    assert all(trial.config == trials[trial.replica_of].config and trial.epochs_done == 2 for trial in trials[4:])
    assert len({trial.seed for trial in trials}) == 10


def test_the_best_mean_wins_and_only_it_meets_the_test_split(confirmed, capsys):
    trials, best = Ledger(confirmed.folder).trials, confirmed.best
    means = {
        runs[0].replica_of: fmean(min(epoch.metrics["val_loss"] for epoch in run.history) for run in runs)
        for runs in (trials[4:7], trials[7:])
    }
    assert best.number == min(means, key=means.get)
    assert {trial.number if trial.replica_of is None else trial.replica_of for trial in trials if trial.test} == {
        best.number
    }
    tested = [trial.test.metrics["accuracy"] for trial in trials[4:] if trial.test]
    expected = {"seeds": 3, "val_mean": means[best.number], "test_mean": fmean(tested), "test_std": stdev(tested)}
    assert {name: best.confirmation[name] for name in expected} == pytest.approx(expected)
    print_summary(confirmed)
    assert f"test accuracy {fmean(tested):.4f} ± {stdev(tested):.4f}" in capsys.readouterr().out


def test_a_lucky_leader_is_overtaken_and_the_winner_still_has_its_weights(tmp_path):
    for seed in range(20):
        settings = {"budget": {"trials": 3}, "search": {"seed": seed}, "keep_checkpoints": 1}
        sweep = run_here(close_race(confirm={"top": 3, "seeds": 1}, **settings), tmp_path / str(seed))
        if sweep.best.value > min(trial.value for trial in sweep.trials):
            break
    else:
        pytest.fail("The trial with the best first score won every time.")
    assert find_model(sweep.folder).card.config["lr"] == sweep.best.params["lr"]


@pytest.mark.parametrize(("ending", "winner"), [("failed", 0), ("out_of_memory", 0), ("diverged", 1)])
def test_only_a_seed_that_diverged_counts_against_a_finalist(ending, winner):
    qualities = [(None, 0.9), (None, 0.6), (0, 0.9), (0, 0.9), (0, 0.9), (1, 0.6), (1, 0.6), (1, 0.6)]
    trials = [invented_trial(n, {}, quality, replica_of=of) for n, (of, quality) in enumerate(qualities)]
    trials[4] = replace(trials[4], state=TrialState(ending))
    assert Ranking(trials, [Metric("val_accuracy", maximize=True)], 2, 3).winner.number == winner


def test_a_confirmation_that_is_cut_short_goes_on_to_the_same_end(confirmed, tmp_path):
    while (sweep := run_here(close_race(confirm=CONFIRM), tmp_path, jobs=3)).state != "finished":
        assert len(Ledger(sweep.folder).trials) <= 10
    assert story(sweep) == story(confirmed)
    assert sweep.best.confirmation == confirmed.best.confirmation


def test_a_finished_sweep_has_an_interval_and_can_be_confirmed_later(tmp_path, capsys):
    sweep = run_here(close_race(), tmp_path)
    interval = binomtest(round(18 * sweep.best.test_accuracy), 18).proportion_ci(method="wilson")
    assert (sweep.best.confirmation, sweep.best.test_interval) == (None, pytest.approx(tuple(interval), abs=1e-6))
    print_summary(sweep)
    assert f"95% interval {interval.low:.3f} to {interval.high:.3f}" in capsys.readouterr().out

    later = run_here(close_race(confirm=CONFIRM), tmp_path)
    assert (len(later.trials), later.best.confirmation["seeds"]) == (4, 3)
    assert later.best.checkpoint is not None


def test_a_larger_budget_afterwards_counts_only_searched_trials(tmp_path):
    run_here(close_race(confirm={"top": 1, "seeds": 2}), tmp_path)
    sweep = run_here(close_race(confirm={"top": 1, "seeds": 2}, budget={"trials": 6}), tmp_path)
    assert (len(sweep.trials), sweep.best.confirmation["seeds"]) == (6, 2)


def test_with_folds_each_image_validates_each_leader_once_and_a_kill_changes_nothing(tmp_path, monkeypatch, capsys):
    validated, compute = [], learner.compute_outputs
    monkeypatch.setattr(learner, "compute_outputs", lambda *a: validated.append(a[2].tolist()) or compute(*a))
    settings = close_race(confirm={"top": 2})
    run_here(settings, tmp_path)
    settings["data"]["folds"], validated[:] = 4, []
    while (sweep := run_here(settings, tmp_path, jobs=5)).state != "finished":
        pass
    replicas = [trial for trial in sweep.snapshot.trials if trial.folds]
    assert [trial.fold for trial in replicas] == [0, 1, 2, 3] * 2
    folds = validated[::2]  # A replica has two epochs.
    assert folds[:4] == folds[4:] and len({row for fold in folds for row in fold}) == sum(map(len, folds[:4])) == 102
    scores = [sweep.snapshot.record.metric.score(trial) for trial in replicas if trial.replica_of == sweep.best.number]
    print_summary(sweep)
    assert f"on 4 folds: mean val_loss {fmean(scores):.4f} ± {stdev(scores):.4f}" in capsys.readouterr().out
