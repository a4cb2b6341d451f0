"""The hub's default cache keeps a large file in a shared store, under its Xet hash."""

import shutil

import hf_xet
import pytest

import hpo
from hpo import export
from hpo.models.backbones.catalogue import RESNET18
from hpo.storage.files import sha256_of
from tests.support.backbones import backbone_sweep, download
from tests.support.sweeps import run_here, small_folder


def xet_hash(file):
    return hf_xet.hash_files([str(file)])[0].hash


@pytest.fixture
def shared_store(tmp_path, monkeypatch):
    weights, cache = download(RESNET18), tmp_path / "hub"
    repository = shutil.copytree(weights.parents[2], cache / weights.parents[2].name, ignore=lambda *_: ["blobs"])
    link = repository / weights.relative_to(weights.parents[2])
    (blob := cache / "blobs" / xet_hash(weights)[:2] / xet_hash(weights)).parent.mkdir(parents=True)
    link.rename(blob)
    link.symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    return blob


@pytest.mark.parametrize("digest_of", [sha256_of, xet_hash], ids=["a new sweep", "one that recorded the Xet hash"])
def test_a_sweep_on_weights_from_the_shared_store_exports_and_continues(digest_of, shared_store, tmp_path, monkeypatch):
    parameters = {"model": RESNET18, "pretrained": True, "fit_head": True, "freeze": 1, "image_size": [16, 20]}
    with monkeypatch.context() as first_run:
        first_run.setattr("hpo.models.backbones.published.sha256_of", digest_of)
        sweep = run_here(backbone_sweep(parameters, budget={"trials": 1}), tmp_path)
    export(str(sweep.folder), tmp_path / "model")
    image = small_folder() / "bag/0.png"
    assert hpo.load_model(tmp_path / "model").predict(image) == hpo.load_model(sweep.folder).predict(image)

    assert len(run_here(backbone_sweep(parameters, budget={"trials": 2}), tmp_path).trials) == 2
    (copy,) = sweep.folder.glob("backbones/*")
    assert copy.stem == digest_of(shared_store)[:16]
    copy.write_bytes(copy.read_bytes()[:-4] + b"oops")
    with pytest.raises(hpo.HpoError, match="missing or damaged"):
        hpo.load_model(sweep.folder)
