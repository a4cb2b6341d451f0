import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hpo import load_model
from hpo.core.errors import InputError, NoResultError
from hpo.storage.folder import hold
from hpo.vision.finding import found_model
from tests.support.builders import NETS, builder_sweep
from tests.support.sweeps import find_model, run_here, small_sweep


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return run_here(builder_sweep(folder, keep_checkpoints=2, search={"early_stopping": "none"}), folder)


def test_a_sweep_its_name_and_its_checkpoint_all_give_the_winner(sweep, monkeypatch):
    monkeypatch.setenv("HPO_OUTPUT", str(sweep.folder.parent))
    for place in (sweep.folder, sweep.name, sweep.best.checkpoint):
        model = find_model(place)
        assert (model.weights, model.card.config["lr"]) == (Path(sweep.best.checkpoint), sweep.best.params["lr"])
        assert model.code.files == {"nets.py": NETS.encode()}


def test_other_trials_can_be_had_while_their_weights_are_kept(sweep):
    _, second, *_, last = sweep.to_dataframe()["number"]
    assert find_model(sweep.folder, second).card.config["lr"] == sweep.trials[second].params["lr"]
    with pytest.raises(NoResultError, match="keep_checkpoints"):
        find_model(sweep.folder, last)
    with pytest.raises(InputError, match="There is no trial 99"):
        find_model(sweep.folder, 99)


def test_a_copy_says_how_to_feed_the_model(sweep, tmp_path):
    find_model(sweep.folder).copy_to(tmp_path)
    card = json.loads((tmp_path / "model.json").read_text())
    assert (card["classes"], card["image_size"], card["channels"]) == (["bag", "sandal", "trouser"], 28, 1)
    assert {"config", "mean", "std", "preprocessing"} <= card.keys()
    assert find_model(tmp_path).code.folders == (tmp_path,)


def test_weights_without_their_builder_ask_for_it(sweep, tmp_path):
    with pytest.raises(InputError, match=r"built by nets\.py, which is missing"):
        find_model(shutil.copy(sweep.best.checkpoint, tmp_path))


def test_other_files_are_not_taken_for_models(sweep, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    (tmp_path / "short.safetensors").write_bytes(Path(sweep.best.checkpoint).read_bytes()[:-10])
    for name in ("foreign.safetensors", "short.safetensors"):
        with pytest.raises(InputError, match="damaged, or is not a model that hpo wrote"):
            find_model(tmp_path / name)
    with pytest.raises(InputError, match=r"no exported model at .*modle\. There is no sweep"):
        find_model(tmp_path / "modle")


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_damaged_weights_are_refused_wherever_they_are(sweep, tmp_path, byte):
    find_model(sweep.folder).copy_to(tmp_path)
    (weights := tmp_path / "model.safetensors").write_bytes(weights.read_bytes()[:-100] + 100 * byte)
    with pytest.raises(InputError, match="does not match its checksum"):
        load_model(tmp_path)


def test_weights_of_format_1_have_no_checksum_but_are_refused_if_they_are_nan(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "storage/formats/1/model", tmp_path, dirs_exist_ok=True)
    (weights := tmp_path / "model.safetensors").write_bytes(weights.read_bytes()[:-100] + 100 * b"\xff")
    with pytest.raises(InputError, match="some weights are NaN"):
        load_model(tmp_path)


def test_an_interrupted_sweep_gives_its_best_model_so_far(tmp_path):
    with pytest.raises(NoResultError, match=r"no model yet.*`hpo run` continues it"):
        find_model(run_here(small_sweep({"epochs": 9}), tmp_path, jobs=0).folder)
    interrupted = run_here(small_sweep({"epochs": 9}), tmp_path, jobs=3)
    leader = max(interrupted.trials, key=lambda trial: trial.value)
    assert (interrupted.state, leader.state) == ("interrupted", "paused")
    assert find_model(interrupted.folder).card.config["lr"] == leader.params["lr"]


def test_the_model_of_a_running_sweep_outlasts_the_deletion_of_its_weights(tmp_path):
    running = run_here(builder_sweep(tmp_path), tmp_path, jobs=1)
    with hold(running.folder), found_model(running.folder) as model:
        weights = Path(running.best.checkpoint).read_bytes()
        Path(running.best.checkpoint).unlink()  # As the sweep does when better weights arrive.
        assert (model.weights.read_bytes(), model.code.files) == (weights, {"nets.py": NETS.encode()})
