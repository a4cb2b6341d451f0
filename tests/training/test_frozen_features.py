import os
import shutil
from collections import Counter

import pytest
import torch

from hpo.datasets.feature_cache import FeatureCache
from hpo.models.backbones.dinov2 import Embeddings
from hpo.models.backbones.splitting import HEAD, NetworkSplit
from hpo.training.batch_loader import BatchLoader
from hpo.training.device_cache import DeviceCache
from hpo.training.frozen_features import FrozenFeatures
from hpo.training.learner import create_learner
from tests.support.backbones import built_backbone
from tests.support.processes import wait_for
from tests.support.training import after_steps, losses, sample, saved_state

PROBE = {"fit_head": True, "freeze": 1}


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """Counts the images that go through DINOv2's first layer, by their size, starting from an empty feature cache."""
    counts, forward = Counter(), Embeddings.forward
    monkeypatch.setattr("hpo.datasets.feature_cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(Embeddings, "forward", lambda self, x: counts.update({x.shape[-1]: len(x)}) or forward(self, x))
    return counts


def tuner(*arguments, **settings):
    return create_learner(built_backbone(*arguments, **settings))


@pytest.mark.parametrize("settings", [PROBE, {"freeze": 1}, {"freeze": 0.5}])
def test_the_frozen_part_sees_each_image_once_in_all_epochs_and_trials(settings, embedded):
    first = after_steps(tuner(**settings), 12)
    assert 292 <= embedded[28] <= 300, "192 training and 100 validation images, and the examples that try the split"
    embedded.clear()
    assert after_steps(tuner(**settings), 12)["val_loss"] == first["val_loss"]
    assert embedded[28] <= 8


def test_training_on_cached_features_is_training_the_whole_network(monkeypatch):
    cached = tuner("test_resnet", freeze=0.6, precision="fp32")
    assert isinstance(cached.inputs, FrozenFeatures)
    monkeypatch.setattr("hpo.training.gradient_descent.split_after_frozen", lambda *arguments: None)
    whole = tuner("test_resnet", freeze=0.6, precision="fp32")
    assert after_steps(whole, 8)["val_loss"] == pytest.approx(after_steps(cached, 8)["val_loss"], 0.01)


def test_augmented_images_are_not_taken_from_the_cache(embedded):
    after_steps(tuner(freeze=0.5, hflip=True), 12)
    assert embedded[28] >= 2 * 192 + 100


@pytest.mark.parametrize("settings", [PROBE, {"fit_head": True, "freeze": 0.5, "drop_path": 0.2, "crop_scale": 0.5}])
def test_a_resume_is_exact_even_when_the_cache_is_gone(settings, embedded, tmp_path):
    expected, paused = after_steps(tuner(**settings), 9), tuner(**settings)
    after_steps(paused, 4)
    shutil.rmtree(tmp_path / "features")
    state = saved_state(paused)
    (resumed := tuner(**settings)).restore(state)
    assert after_steps(resumed, 5)["val_loss"] == pytest.approx(expected["val_loss"], 1e-3)


def test_a_device_with_room_computes_ahead_and_keeps_the_features_for_later_jobs(embedded, monkeypatch):
    settings = {"freeze": 0.5, "batch_size": 4, "precision": "fp32"}
    loader = BatchLoader(sample(48), torch.device("cpu"))
    monkeypatch.setattr(FrozenFeatures, "batch_size", 32)
    loader.cache = DeviceCache(1e9)
    first = tuner("dinov2", loader, **settings)
    embedded.clear()
    first.advance()
    assert embedded[28] == 32
    expected = losses(first, 1)

    from_disk = tuner("dinov2", BatchLoader(sample(48), torch.device("cpu")), **settings)
    assert losses(from_disk, 1) == expected
    monkeypatch.setattr(FeatureCache, "read", None)
    assert losses(tuner("dinov2", loader, **settings), 1) == expected


def test_two_workers_that_need_the_same_features_divide_the_work(tmp_path, monkeypatch):
    model = built_backbone(precision="fp32")
    monkeypatch.setenv("HPO_CACHE", str(tmp_path))
    monkeypatch.setattr("hpo.training.frozen_features.plain_images", lambda model, rows: rows)

    def work(name, other):
        def frozen(rows):
            with (tmp_path / name).open("a") as log:
                print(*rows.tolist(), file=log)
            wait_for((tmp_path / other).exists, seconds=20)  # Which it never would, if the other worker only waited.
            return rows[:, None].float()

        features = FrozenFeatures(model, NetworkSplit(HEAD, frozen, None, (1,)))
        features.expect(batches := torch.arange(96).split(16))
        found = [features.take(rows)[0] for rows in batches]
        return torch.cat(found).flatten().tolist() == list(range(96))

    if (child := os.fork()) == 0:
        try:
            os._exit(0 if work("child", "parent") else 1)
        finally:
            os._exit(1)
    assert work("parent", "child")
    assert os.waitpid(child, 0)[1] == 0
    computed = [int(row) for name in ("parent", "child") for row in (tmp_path / name).read_text().split()]
    assert sorted(computed) == list(range(96))
