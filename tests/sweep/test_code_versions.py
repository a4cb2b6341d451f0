"""A builder, or a module that it imports, is edited between two runs."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hpo
from hpo import export
from hpo.core.errors import InputError, NoResultError
from hpo.storage.ledger import Ledger
from tests.support.builders import NO_VIT
from tests.support.sweeps import Notes, run_here, small_sweep

NETS = """\
from torch import nn
from hpo_test_parts.activations import Activation

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 8), Activation(), nn.Linear(8, num_classes))
"""
RELU = "from torch import nn\nclass Activation(nn.ReLU): ...\n"
SIGMOID = RELU.replace("ReLU", "Sigmoid")
BREAKS_LATER = f"""{RELU}
def forward(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    assert self.calls < 12
    return x
Activation.forward = forward
"""
LAZY = f"""{RELU}
def forward(self, x):
    from .gain import GAIN
    return GAIN * x
Activation.forward = forward
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def run(tmp_path):
    def run(activations=RELU, nets=NETS, parameters=None, jobs=None, notes=None, **keys):
        (tmp_path / "hpo_test_parts").mkdir(exist_ok=True)
        (tmp_path / "hpo_test_parts/activations.py").write_text(activations)
        (tmp_path / "nets.py").write_text(nets)
        sweep = small_sweep({**NO_VIT, "model": f"{tmp_path}/nets.py:build", **(parameters or {})}, **keys)
        return run_here(sweep, tmp_path / "runs", jobs=jobs, notes=notes)

    return run


def version_to_accept(run, **edit):
    with pytest.raises(InputError, match=r"Either restore it from .*code/.*name=NEW_NAME.*accept_code=") as refusal:
        run(**edit)
    return re.search(r"accept_code=(\w+)", str(refusal.value))[1]


def activation_of(model):
    return type(hpo.load_model(model).module[1][2]).__base__


@pytest.mark.parametrize("edit", [{"activations": SIGMOID}, {"nets": NETS.replace("Activation()", "nn.Sigmoid()")}])
def test_an_edit_is_refused_and_the_export_is_still_the_trained_model(run, tmp_path, edit):
    sweep = run()
    version_to_accept(run, **edit)
    model = export(sweep, tmp_path / "elsewhere/model")
    assert (model / "nets.py").is_file() and (model / "hpo_test_parts/activations.py").is_file()
    assert activation_of(tmp_path / "elsewhere/model") is activation_of(sweep.folder) is nn.ReLU

    (tmp_path / "elsewhere/model/hpo_test_parts/activations.py").write_text(SIGMOID)
    with pytest.raises(InputError, match="is not the one that trained"):
        hpo.load_model(tmp_path / "elsewhere/model")


def test_comments_docstrings_and_formatting_are_no_edit(run):
    first = run()
    assert run(f'"""Why."""\n\n{RELU}# So.\n', NETS.replace(", ", " ,  ")).trials == first.trials


def test_code_that_never_produced_a_score_is_mended_freely_beside_code_that_has(run, tmp_path):
    models = {"model": [f"{tmp_path}/nets.py:build", f"{tmp_path}/other.py:build"], "lr": [1e-3, 1e-2]}
    (tmp_path / "other.py").write_text("def build(): raise RuntimeError")
    assert [trial.state for trial in run(parameters=models, search={"sampler": "grid"}).trials].count("failed") == 2
    (tmp_path / "other.py").write_text(NETS)
    assert run(parameters={**models, "lr": [1e-3, 1e-2, 3e-3]}, budget={"trials": 6}).trials[-1].value is not None


def test_trials_that_halted_the_sweep_after_an_epoch_start_again_on_the_mended_code(run):
    with pytest.raises(NoResultError):
        run(BREAKS_LATER, search={"early_stopping": "none"})
    assert {trial.state for trial in run(search={"early_stopping": "none"}).trials} == {"completed"}


def test_after_an_accepted_edit_each_trial_goes_on_with_the_code_that_it_began_with(run, tmp_path):
    keys = {"parameters": {"epochs": 9}, "keep_checkpoints": 9}
    run(jobs=2, **keys)
    version = version_to_accept(run, activations=SIGMOID, **keys)
    sweep = run(SIGMOID, accept_code=version, search={"early_stopping": "none"}, notes=(notes := Notes()), **keys)
    assert "Changed the code in hpo_test_parts/activations.py" in notes
    assert [len(trial.history) for trial in sweep.trials] == [9] * 4
    weights = [max(sweep.folder.glob(f"trials/{number:04d}/weights-*")) for number in range(4)]
    assert list(map(activation_of, weights)) == [nn.ReLU, nn.ReLU, nn.Sigmoid, nn.Sigmoid]
    assert version_to_accept(run, activations=RELU.replace("ReLU", "Tanh"), accept_code=version, **keys) != version


def test_two_models_import_their_own_helper_even_inside_forward(run, tmp_path):
    (tmp_path / "hpo_test_parts").mkdir()
    models = []
    for gain in (1, 2):
        (tmp_path / "hpo_test_parts/gain.py").write_text(f"GAIN = {gain}")
        models.append(hpo.load_model(run(LAZY, name=f"gain {gain}", budget={"trials": 1}).folder))
    assert [float(model.module[1][2](torch.ones(1))) for model in models] == [1, 2]


def test_a_builders_sweep_of_format_1_is_guarded_too(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "storage/formats/1/builder", tmp_path / "stored")
    before = hpo.open_sweep(stored / "sweep")
    (stored / "nets.py").write_text((stored / "nets.py").read_text().replace("ReLU", "Sigmoid"))
    with pytest.raises(InputError, match=r"restore it from .*builders") as refusal:
        run_here(stored / "sweep.yaml", stored)
    with (stored / "sweep.yaml").open("a") as file:
        file.write(f"accept_code: {re.search('accept_code=([a-z0-9]+)', str(refusal.value))[1]}\n")
        file.write("confirm: {top: 1, seeds: 1}\n")
    after = run_here(stored / "sweep.yaml", stored)
    assert after.best.test_accuracy == before.best.test_accuracy
    assert len({trial.code_digest for trial in Ledger(after.folder).trials}) == 1
    assert all(
        type(hpo.load_model(weights).module[1][2]) is nn.ReLU for weights in after.folder.glob("trials/*/weights-*")
    )
