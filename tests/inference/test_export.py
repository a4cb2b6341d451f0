import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import hpo
from hpo.core.errors import HpoError, InputError
from hpo.inference.export import export
from tests.support.builders import NETS, NO_VIT, builder_sweep
from tests.support.sweeps import find_model, run_here, small_folder, small_sweep

ONCE = {"lr": 0.01, "epochs": 1}
FILES = ("README.md", "model.json", "model.safetensors", "split.safetensors", "MLmodel", "python_env.yaml", "hpo.zip")
TWO_FACED = """
class TwoFaced(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1)) + __import__("torch").compiler.is_exporting()

def build(num_classes):
    return TwoFaced(784, num_classes)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return find_model(run_here(small_sweep(ONCE), tmp_path_factory.mktemp("runs")).folder)


@pytest.fixture
def pictures():
    return sorted(small_folder().glob("*/[12].png"))


def test_an_export_outlives_its_sweep_and_the_users_file(pictures, tmp_path):
    (work := tmp_path / "work").mkdir()
    sweep = run_here(builder_sweep(work, parameters=ONCE), work)
    expected = hpo.load_model(sweep.folder).predict(pictures)
    files = export(find_model(sweep.folder), tmp_path / "new/model")
    assert set(files) == {*FILES, "nets.py"}
    shutil.rmtree(work)
    assert hpo.load_model((tmp_path / "new/model").rename(tmp_path / "moved")).predict(pictures) == expected


@pytest.mark.parametrize("damaged", [[], ["model.safetensors"], ["model.json"]], ids=str)
def test_an_earlier_export_is_replaced_with_its_onnx(damaged, model, tmp_path):
    export(model, tmp_path)
    for name in (*damaged, "model.onnx", "notes.txt"):
        (tmp_path / name).write_text("earlier")
    export(model, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {*FILES, "notes.txt"}
    assert find_model(tmp_path).card == model.card


def test_other_things_are_not_overwritten(model, tmp_path):
    (tmp_path / "model.json").write_text("mine")
    for destination in (tmp_path, tmp_path / "model.json", tmp_path / "model.json" / "inside"):
        with pytest.raises(InputError, match="Choose"):
            export(model, destination)
    assert (tmp_path / "model.json").read_text() == "mine"


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_another_tools_weights_are_not_overwritten(metadata, model, tmp_path):
    theirs = safetensors.torch.save({"weight": torch.ones(3)}, metadata)
    (tmp_path / "model.safetensors").write_bytes(theirs)
    with pytest.raises(InputError, match="not an exported model"):
        export(model, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == theirs


@pytest.mark.parametrize(
    "network", [{}, {**NO_VIT, "model": "resnet", "layers": [1], "width": 4}], ids=["vit", "resnet"]
)
def test_onnx_takes_raw_pixels_and_agrees_with_torch(network, pictures, tmp_path, capfd):
    sweep = run_here(small_sweep({**ONCE, **network}), tmp_path)
    capfd.readouterr()
    assert "model.onnx" in export(find_model(sweep.folder), tmp_path / "model", format="onnx")
    assert capfd.readouterr() == ("", "")
    import onnxruntime  # Only now, when export has switched its telemetry off.

    session = onnxruntime.InferenceSession(tmp_path / "model/model.onnx")
    (logits,) = session.run(["logits"], {"pixels": np.float32([[Image.open(file)] for file in pictures])})
    expected = hpo.load_model(sweep.folder).probabilities(pictures)
    torch.testing.assert_close(torch.tensor(logits).softmax(dim=1), expected, atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == sweep.classes


def test_onnx_that_disagrees_is_not_written(tmp_path):
    sweep = run_here(builder_sweep(tmp_path, NETS + TWO_FACED, ONCE), tmp_path)
    with pytest.raises(HpoError, match="logits differ from torch's by"):
        export(find_model(sweep.folder), tmp_path / "out/model", format="onnx")
    assert not list((tmp_path / "out").iterdir())


def test_the_model_cards_lines_load_the_pt2_without_hpo_and_it_is_calibrated(pictures, tmp_path):
    sweep = run_here(small_sweep({**ONCE, "epochs": 5, "label_smoothing": 0.7}), tmp_path)
    export(model := find_model(sweep.folder), tmp_path / "model", format="pt2")
    assert model.card.temperature != 1
    card = (tmp_path / "model/README.md").read_text()
    low, high = sweep.best.test_interval
    assert f"| accuracy | {sweep.best.test_accuracy:.4f} | {low:.3f} to {high:.3f} |" in card and "84 train" in card
    (lines,) = re.findall(r"```python\n(import torch.*?)```", card, re.DOTALL)
    np.save(tmp_path / "pixels.npy", np.float32([[Image.open(file)] for file in pictures]))
    script = f"""import sys; sys.modules["hpo"] = sys.modules["einops"] = None
{lines}
import numpy
logits = torch.export.load("model.pt2").module()(torch.from_numpy(numpy.load("../pixels.npy")))
print(logits.softmax(dim=1).tolist())"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "model")
    torch.testing.assert_close(torch.tensor(json.loads(printed)), hpo.load_model(sweep.folder).probabilities(pictures))


def test_the_model_card_survives_another_export_shows_names_as_text_and_spares_the_users_readme(model, tmp_path):
    export(replace(model, card=replace(model.card, classes=["<b>a_b", "[x](y)", "*c*"])), tmp_path / "marked")
    assert r"&lt;b>a_b, \[x\](y), \*c\*." in (tmp_path / "marked/README.md").read_text()
    export(model, tmp_path / "first")
    export(find_model(tmp_path / "first"), tmp_path / "second")
    card = (tmp_path / "second/README.md").read_text()
    assert card == (tmp_path / "first/README.md").read_text()
    (tmp_path / "second/README.md").write_text("mine")
    export(model, tmp_path / "second")
    assert [(tmp_path / "second" / name).read_text() for name in ("README.md", "README.hpo.md")] == ["mine", card]
