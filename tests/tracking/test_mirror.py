import math
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from ruamel.yaml import YAML

import hpo
from hpo.core.errors import HpoError, InputError, NoResultError
from hpo.core.hashing import digest
from hpo.core.trial import Suggestions, TrialState
from hpo.inference.model_folder import StoredModel
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepState
from hpo.sweep.mirror import fill_store
from hpo.sweep.report_writer import write_sweep_report
from hpo.sweep.tasks import outputs_of
from hpo.tracking import embedded
from hpo.tracking.faults import PartlySentError
from hpo.tracking.fetching import download_checkpoint
from hpo.tracking.mirror import Mirror
from hpo.vision.finding import model_at
from tests.support.sweeps import run_here, small_folder, small_sweep
from tests.support.tracking import Mirrored, send


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("output")


@pytest.fixture
def spec(request):
    return small_sweep(name=request.node.name, keep_checkpoints=2)


@pytest.fixture(scope="module")
def sent(output):
    sweep = run_here(small_sweep(budget={"trials": 6}, keep_checkpoints=2, tracking={"register": "garments"}), output)
    write_sweep_report(sweep)
    assert send(sweep.folder) == []
    return sweep


def test_a_trial_is_a_child_run_with_its_parameters_and_curves(sent):
    mirrored = Mirrored(sent.folder)
    mirrored.assert_matches_ledger()
    assert [run.info.run_name for run in mirrored.trials] == [f"small-00{number}" for number in range(6)]
    curves = {
        "score",
        "train_loss",
        "val_loss",
        "val_accuracy",
        "val_balanced_accuracy",
        "val_f1",
        "val_auc",
        "val_average_precision",
        "val_top5_accuracy",
        "images_per_second",
    }
    assert set(mirrored.trials[sent.best.number].data.metrics) == {*curves, "num_parameters", "test_accuracy"}


def test_a_warning_about_the_scores_is_a_tag_of_every_run(spec, output, tmp_path):
    photos = shutil.copytree(small_folder(), tmp_path / "photos")
    shutil.copy(photos / "bag/0.png", photos / "sandal/bag.png")
    send((sweep := run_here(spec | {"data": {"path": str(photos)}, "budget": {"trials": 1}}, output)).folder)
    assert ["carry different labels" in run.data.tags["warnings"] for run in Mirrored(sweep.folder).runs] == [True] * 2


def test_the_parent_has_the_sweep_file_versions_fingerprint_result_and_report(sent, tmp_path):
    mirrored = Mirrored(sent.folder)
    parent, record = mirrored.parent, mirrored.ledger.sweep
    assert (parent.info.run_name, parent.info.status) == ("small", "FINISHED")
    assert parent.data.tags["data_fingerprint"] == record.task.fingerprint
    assert parent.data.tags["version.torch"] == record.versions["torch"]
    assert parent.data.tags["best_trial"] == str(sent.best.number)
    assert parent.data.metrics == {
        "best_score": max(trial.value for trial in sent.trials),
        "best_val_accuracy": sent.best.value,
        "test_accuracy": sent.best.test_accuracy,
    }
    artifacts = Path(mirrored.client.download_artifacts(parent.info.run_id, "", str(tmp_path)))
    assert YAML(typ="safe").load(artifacts / "sweep.yaml") == record.settings.resolved()
    assert (artifacts / "report.html").read_bytes() == (sent.folder / "report.html").read_bytes()


def test_sending_twice_changes_nothing(sent):
    def files():
        return {path: path.stat().st_mtime_ns for path in (sent.folder.parent / ".mlflow" / "artifacts").rglob("*")}

    before = Mirrored(sent.folder).everything(), files()
    write_sweep_report(sent)
    assert send(sent.folder) == []
    assert (Mirrored(sent.folder).everything(), files()) == before


def test_following_a_sweep_keeps_only_the_best_checkpoints_and_the_latest_result(spec, output):
    # A grid of rising learning rates, so that later trials overtake earlier ones.
    rising = {"lr": [1e-6, 2e-6, 3e-6, 1e-3, 2e-3, 3e-3, 4e-3, 5e-3]}
    spec, ever = {**spec, "search": {"sampler": "grid"}, "parameters": spec["parameters"] | rising}, set()
    for trials, jobs in [(3, 2), (3, None), (8, 3), (8, None)]:
        sweep = run_here({**spec, "budget": {"trials": trials}}, output, jobs=jobs)
        send(sweep.folder)
        mirrored = Mirrored(sweep.folder)
        assert mirrored.with_checkpoints() == sorted(trial.number for trial in sweep.snapshot.ranking.best_to_keep(2))
        assert mirrored.parent.data.metrics["best_score"] == max(trial.value for trial in sweep.trials)
        ever |= set(mirrored.with_checkpoints())
    assert len(ever) > 2
    mirrored.assert_matches_ledger()
    assert mirrored.parent.data.metrics["test_accuracy"] == sweep.best.test_accuracy
    records = [value for _, value in mirrored.history(mirrored.parent, "best_score")]
    assert records == sorted(set(records))


def test_sorting_by_score_gives_the_leaderboard_and_broken_trials_can_be_found(spec, output, tmp_path):
    ledger = Ledger(folder := run_here(spec, output).folder)
    best, second = ledger.sweep.rank(ledger.trials).leaderboard[:2]
    traceback = "Traceback (most recent call last):\n  File \"a.py\", line 1\nKeyError: 'oops'\n"
    send(folder)
    ledger.write(replace(best, state=TrialState.DIVERGED), replace(second, state=TrialState.FAILED, error=traceback))
    send(folder)

    mirrored = Mirrored(folder)
    children = f"tags.`mlflow.parentRunId` = '{mirrored.parent.info.run_id}'"
    scores = [run.data.metrics["score"] for run in mirrored.search(children, order_by=["metrics.score DESC"])]
    assert scores[:2] == list(hpo.open_sweep(folder).to_dataframe()["value"][:2])
    assert all(map(math.isnan, scores[2:]))
    (failed,) = mirrored.search(f"{children} and tags.state = 'failed'")
    assert (failed.info.status, failed.data.tags["error"]) == ("FAILED", "KeyError: 'oops'")
    assert Path(mirrored.client.download_artifacts(failed.info.run_id, "error.txt", tmp_path)).read_text() == traceback

    ledger.write(second)  # As when the cause is mended, and the trial is tried again.
    send(folder)
    assert "error" not in Mirrored(folder).trials[second.number].data.tags


def test_the_score_is_the_leaderboards_whatever_was_sent_before(spec, output):
    ledger = Ledger(folder := run_here({**spec, "budget": {"trials": 1}}, output, jobs=9).folder)
    (trial,) = ledger.trials

    def scores_after(*accuracies, single_pass=False):
        history = tuple(
            replace(result, metrics={"val_accuracy": accuracy}, single_pass=single_pass)
            for result, accuracy in zip(trial.history, accuracies, strict=False)
        )
        ledger.write(replace(trial, history=history, state=TrialState.PAUSED))
        send(folder)
        mirrored = Mirrored(folder)
        assert mirrored.parent.data.metrics["best_score"] == mirrored.trials[0].data.metrics["score"]
        return [score for _, score in mirrored.history(mirrored.trials[0], "score")]

    assert scores_after(0.5, 0.9, 0.7, single_pass=True) == [0.5, 0.9, 0.7]  # A linear probe's latest result counts.
    assert scores_after(0.5, 0.6) == [0.5, 0.6]  # A trial that starts again keeps no point of its first attempt.
    assert Mirrored(folder).deleted_names == [f"{folder.name}-000"]


def test_only_a_trial_that_could_win_has_a_score_and_the_winner_is_marked(spec, output):
    ledger = Ledger(folder := run_here(spec | {"search": {"early_stopping": "none"}}, output).folder)
    best, second, third, last = ledger.sweep.rank(ledger.trials).leaderboard
    pruned = tuple(replace(result, intermediate=True) for result in second.history)
    ledger.write(
        replace(best, suggestions=Suggestions(constraints={"size": 1.0})),
        replace(second, state=TrialState.STOPPED, history=pruned, suggestions=Suggestions()),
    )
    send(folder)
    mirrored = Mirrored(folder)
    children = f"tags.`mlflow.parentRunId` = '{mirrored.parent.info.run_id}'"
    runs = mirrored.search(children, order_by=["tags.`hpo.order`"])
    assert [run.data.tags.get("winner") for run in runs] == ["true", None, None, None]
    assert [int(run.data.tags["hpo.trial"]) for run in runs[:2]] == [third.number, last.number]
    assert {run.data.tags["state"] for run in runs[2:]} == {"infeasible", "stopped"}
    assert ["score" in run.data.metrics for run in runs] == [True, True, False, False]


def test_a_checkpoint_that_was_sent_before_its_test_gets_the_test_score(spec, output, tmp_path):
    ledger = Ledger((sweep := run_here(spec, output)).folder)
    winner = ledger.trials[sweep.best.number]
    for trial in (replace(winner, test=None), winner):
        ledger.write(trial)
        send(sweep.folder)
    mirrored = Mirrored(sweep.folder)
    card = mirrored.client.download_artifacts(
        mirrored.trials[winner.number].info.run_id, "checkpoint/README.md", tmp_path
    )
    assert f"| accuracy | {sweep.best.test_accuracy:.4f} |" in Path(card).read_text()


def test_no_value_name_or_run_keeps_the_rest_from_mlflow(spec, output, monkeypatch):
    ledger = Ledger(folder := run_here(spec, output).folder)
    odd, winner = ledger.trials[1], ledger.sweep.rank(ledger.trials).winner
    side_metrics = {"huge": 10**400, "a(": 1, "a)": 2, "a_": 3, "": 4, "../\udce9": 5}
    history = tuple(replace(result, metrics={**result.metrics, **side_metrics}) for result in odd.history)
    ledger.write(replace(odd, history=history, params={"path": "caf\udce9\0"}, error="No caf\udce9"))
    refused, log_batch = next(n for n in (0, 2) if n != winner.number), MlflowClient.log_batch

    def refusing(client, run_id, *arguments, **options):
        if client.get_run(run_id).data.tags["hpo.trial"] == str(refused):
            raise MlflowException("Not this one.")
        return log_batch(client, run_id, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(PartlySentError, match=f"trial {refused}"):
        patch.setattr(MlflowClient, "log_batch", refusing)
        send(folder)
    runs = Mirrored(folder).trials
    assert ["score" in run.data.metrics for run in runs] == [number != refused for number in range(4)]
    assert sorted(value for name, value in runs[1].data.metrics.items() if name.startswith(("a_", "_"))) == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert (runs[1].data.params, runs[1].data.tags["error"]) == ({"path": r"caf\udce9\x00"}, r"No caf\udce9")
    assert send(folder) == []
    assert "score" in Mirrored(folder).trials[refused].data.metrics


def test_a_masked_uri_is_not_used(sent):
    with pytest.raises(HpoError, match="MLFLOW_TRACKING_URI must give the whole URI"):
        send(sent.folder, f"{sent.tracking_uri}?passwd=***")


def test_the_pareto_front_is_tagged_and_keeps_its_checkpoints(spec, output):
    spec |= {"metric": ["val_loss", "num_parameters"], "search": {"early_stopping": "none"}, "keep_checkpoints": 1}
    spec["parameters"] |= {"dim": [8, 16, 32, 64]}
    for trials in (2, 6):
        sweep = run_here({**spec, "budget": {"trials": trials}}, output)
        send(sweep.folder)
        mirrored, front = Mirrored(sweep.folder), sorted(trial.number for trial in sweep.snapshot.ranking.front)
        assert [n for n, run in enumerate(mirrored.trials) if run.data.tags.get("pareto_front") == "true"] == front
        assert mirrored.with_checkpoints() == front
    assert len(front) > 1


class Killed(BaseException):
    pass


def test_a_mirror_that_dies_after_every_single_write_still_sends_everything_once(spec, output, monkeypatch):
    folder, deaths = run_here({**spec, "budget": {"trials": 2}}, output).folder, set()
    monkeypatch.setattr("hpo.tracking.mirror.publish", lambda *arguments: None)

    def dying(method):
        def write(client, *arguments, **options):
            result = method(client, *arguments, **options)
            if (moment := (method.__name__, *(str(a) for a in arguments if "/" not in str(a)))) not in deaths:
                deaths.add(moment)
                raise Killed
            return result

        return write

    for name in ("create_run", "log_batch", "log_text", "log_artifacts", "set_tag", "set_terminated"):
        monkeypatch.setattr(MlflowClient, name, dying(getattr(MlflowClient, name)))
    while True:
        try:
            send(folder)
            break
        except Killed:
            pass
    assert len(deaths) >= 15
    (mirrored := Mirrored(folder)).assert_matches_ledger()
    assert mirrored.with_checkpoints() == [0, 1]


def test_another_store_gets_pictures_and_names_only_when_the_sweep_file_asks(output, tmp_path):
    photos, stored = tmp_path / "ward7/photos", tmp_path / "stored"
    for image in small_folder().glob("*/*.png"):
        label = "bag" if int(image.stem) % 3 == 0 else image.parent.name  # So that there are mistakes to show.
        copy = photos / label / f"patient_MRN{image.stem}-{image.parent.name}" / "xray.png"
        copy.parent.mkdir(parents=True)
        shutil.copy(image, copy)
    uri = embedded.prepare(output)  # Not that of this sweep's output folder.
    MlflowClient(uri).create_experiment("team", str(stored))
    data = {"path": str(photos), "groups": "*/<group>/*", "exclude": "bag/patient_MRN0-bag/xray.png"}
    spec = small_sweep(data=data, budget={"trials": 2}, tracking={"experiment": "team", "register": "team"})
    ledger = Ledger(folder := run_here(spec, tmp_path).folder)
    winner, loser = ledger.sweep.rank(ledger.trials).leaderboard
    mistake, error = winner.test.details["mistakes"][0], f"OSError: cannot identify {copy}"
    suspect = {**mistake, "problem": "outlier", "label": "bag", "suggestion": None, "jpeg": "SUSPECT" * 9}
    details = {**winner.test.details, "audit": {"images": 9, "counts": {"outlier": 1}, "suspects": [suspect]}}
    noted = Suggestions({}, user_attrs={"hardest": {copy.parent.name: 0.1}, "folds": 5})
    ledger.write(
        replace(winner, test=replace(winner.test, details=details)),
        replace(loser, state=TrialState.FAILED, error=error, suggestions=noted),
        sweep=replace(ledger.sweep, error=error),
    )
    private = {
        "ward7/photos",
        "patient_MRN",
        "xray.png",
        suspect["jpeg"],
        mistake.get("jpeg") or mistake["png"],
        mistake["heat_map"],
    }

    def found_after_sending(**tracking):
        settings = ledger.sweep.settings
        settings = settings.model_copy(update={"tracking": settings.tracking.model_copy(update=tracking)})
        ledger.write(sweep=replace(ledger.sweep, settings=settings))
        write_sweep_report(hpo.open_sweep(folder))
        assert send(folder, uri) == []
        files = [file for file in stored.rglob("*") if file.is_file()] + [output / ".mlflow/mlflow.db"]
        everything = b"".join(bytes(file) + file.read_bytes() for file in files)
        return {text for text in private if text.encode() in everything}

    assert found_after_sending() == set()
    report, sweep_file = (next(stored.glob(f"*/artifacts/{name}")) for name in ("report.html", "sweep.yaml"))
    page = report.read_text().partition("<footer>")[0]
    assert "<img" not in page and all(f'id="{part}"' in page for part in ("confusion", "calibration", "leaderboard"))
    assert YAML(typ="safe").load(sweep_file)["data"]["val_fraction"] == ledger.sweep.settings.data.val_fraction
    assert Mirrored(folder, uri).trials[loser.number].data.tags["user_attrs.folds"] == "5"
    assert any(stored.rglob("MLmodel"))

    assert found_after_sending(send_pictures_and_paths=True) == private
    found_after_sending(send_pictures_and_paths=False)  # SQLite's file may keep old values in its free pages.
    assert "xray.png" not in repr(Mirrored(folder, uri).everything()) + report.read_text() + sweep_file.read_text()


@pytest.fixture
def deletable(spec, output, monkeypatch):
    """Runs or continues a sweep that has an experiment and a registered model of its own, and returns its folder."""
    monkeypatch.setattr("hpo.tracking.publishing._save", lambda model, data, folder: data)  # That takes seconds.
    name = digest(spec["name"])

    def run(trials, register=name):
        sections = {"budget": {"trials": trials}, "tracking": {"experiment": name, "register": register}}
        sweep = small_sweep({"epochs": 1}, name=spec["name"], search={"sampler": "random"}, **sections)
        return run_here(sweep, output).folder

    return run


@pytest.mark.parametrize("victim", ["trial", "parent", "experiment"])
def test_what_was_deleted_stays_deleted_even_once_it_is_purged(deletable, victim):
    send(folder := deletable(trials=2))
    before = Mirrored(folder)
    client, experiment = before.client, before.experiment.experiment_id
    loser = before.trials[1 - hpo.open_sweep(folder).best.number]
    victims = {"trial": [loser], "parent": [before.parent], "experiment": before.runs}[victim]
    wanted = [run.data.tags["hpo.trial"] for run in before.runs if run not in victims] + ["2"] * (victim == "trial")

    def assert_stays_deleted():
        assert ["deleted" in warning for warning in send(folder)] == ([] if victim == "trial" else [True])
        experiments = [each.experiment_id for each in client.search_experiments(ViewType.ALL)]
        alive = client.search_runs(experiments, f"tags.`hpo.sweep_id` = '{before.ledger.sweep.uuid}'")
        assert sorted(run.data.tags["hpo.trial"] for run in alive) == sorted(wanted)
        assert Mirror(Ledger(folder), outputs_of("vision"), "", lambda **message: None).was_sent  # `hpo ui` asks that.

    if victim == "experiment":
        client.delete_experiment(experiment)
    else:
        client.delete_run(victims[0].info.run_id)
    deletable(trials=3)
    assert_stays_deleted()

    store = client._tracking_client.store  # The rest is what `mlflow gc` does.
    for run in victims:
        store._hard_delete_run(run.info.run_id)
    if victim == "experiment":
        store._hard_delete_experiment(experiment)
    assert_stays_deleted()


def test_a_deleted_experiment_takes_no_new_sweep_until_it_is_restored(deletable, output):
    ledger, client = Ledger(deletable(trials=1)), MlflowClient(embedded.prepare(output))
    experiment = client.create_experiment(ledger.sweep.settings.tracking.experiment, embedded.artifact_root(output))
    client.delete_experiment(experiment)
    (warning,) = send(ledger.folder)
    assert "set tracking.experiment" in warning and client.get_experiment(experiment).lifecycle_stage == "deleted"
    client.restore_experiment(experiment)
    assert send(ledger.folder) == []
    Mirrored(ledger.folder).assert_matches_ledger()


def test_a_running_mirror_adds_nothing_to_a_sweep_that_was_deleted_meanwhile(deletable):
    ledger = Ledger(folder := deletable(trials=1))
    runs, artifacts = (Mirror(ledger, outputs_of("vision"), "", lambda **message: None) for _ in range(2))
    runs.send_runs()
    ledger.write(sweep=replace(ledger.sweep, state=SweepState.RUNNING))
    artifacts.send_artifacts()
    mirrored = Mirrored(folder)
    mirrored.client.delete_run(mirrored.parent.info.run_id)
    deletable(trials=2)
    ledger.refresh()
    for send_part in (runs.send_runs, artifacts.send_artifacts):
        with suppress(PartlySentError):  # Which the process answers with a new Mirror, and no warning.
            send_part()
    assert len(send(folder)) == 1
    assert len(Mirrored(folder).runs) == 2
    assert mirrored.client.search_logged_models([mirrored.experiment.experiment_id]) == []
    mirrored.client.restore_run(mirrored.parent.info.run_id)
    assert send(folder) == []
    Mirrored(folder).assert_matches_ledger()


def test_a_deleted_version_or_model_stays_deleted(deletable):
    send(folder := deletable(trials=1))
    mirrored = Mirrored(folder)
    client, name, parent = mirrored.client, mirrored.experiment.name, mirrored.parent
    client.delete_registered_model(name)
    client.delete_tag(parent.info.run_id, "hpo.registered")  # As when another trial has led for a while.
    assert send(folder) == []
    assert client.search_registered_models(f"name = '{name}'") == []

    client.delete_logged_model(parent.data.tags["best_model"].removeprefix("models:/"))
    (warning,) = send(deletable(trials=1, register="renamed"))
    assert "deleted" in warning and "best_model" not in Mirrored(folder).parent.data.tags
    assert client.search_logged_models([mirrored.experiment.experiment_id]) == []
    assert client.search_registered_models("name = 'renamed'") == []


def test_a_moved_output_folder_with_odd_characters_gets_its_runs_and_artifacts_again(tmp_path, monkeypatch):
    first, second = tmp_path / 'it\'s 100% "é" #1?', tmp_path / "new %41 & 猫"
    spec = small_sweep(search={"sampler": "random"}, name='l\'été `x` "y" 50%')
    send(run_here(spec, first).folder)
    shutil.move(first, second)
    fill_store(second, (notes := []).append)
    Mirrored(second / spec["name"]).assert_matches_ledger()
    fill_store(second, notes.append)
    assert len(notes) == 1 and {path.name for path in second.glob(".mlflow/moved-*/*")} == {"mlflow.db", "artifacts"}
    sweep = run_here({**spec, "budget": {"trials": 5}}, second)
    send(sweep.folder)

    (mirrored := Mirrored(sweep.folder)).assert_matches_ledger()
    assert mirrored.with_checkpoints() == sorted(trial.number for trial in sweep.snapshot.ranking.best_to_keep(3))
    assert list(tmp_path.iterdir()) == [second]
    monkeypatch.setenv("HPO_OUTPUT", str(second))
    with model_at(f"runs:/{mirrored.parent.info.run_id}") as model:
        assert model.weights.read_bytes() == Path(sweep.best.checkpoint).read_bytes()


def test_every_kind_of_uri_gives_the_winners_weights(sent, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", embedded.prepare(sent.folder.parent))
    mirrored = Mirrored(sent.folder)
    parent, winner = (run.info.run_id for run in (mirrored.parent, mirrored.trials[sent.best.number]))
    for place, trial in [
        (f"runs:/{parent}", None),
        (f"runs:/{parent}", sent.best.number),
        (f"runs:/{winner}/checkpoint", None),
        ("models:/garments@best", None),
    ]:
        with download_checkpoint(place, trial) as (_, folder):
            assert StoredModel.at(folder).weights.read_bytes() == Path(sent.best.checkpoint).read_bytes()

    dropped = min(set(range(6)) - set(mirrored.with_checkpoints()))
    for place, trial, error, message in [
        (f"runs:/{parent}", dropped, NoResultError, "keep_checkpoints"),
        (f"runs:/{parent}", 99, InputError, "no trial 99"),
        ("runs:/0123", None, InputError, "not found"),
        ("models:/nothing@best", None, InputError, "cannot be read from MLflow"),
        ("models:/garments@best", 1, InputError, "--trial"),
        ("http://127.0.0.1/#/experiments/1", None, InputError, "names no run"),
    ]:
        with pytest.raises(error, match=message), download_checkpoint(place, trial):
            pass


def test_a_uri_without_a_server_names_the_variable():
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI"), model_at("runs:/0123"):
        pass
