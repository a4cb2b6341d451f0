import pytest
import torch

from hpo.training.batch_loader import BatchLoader
from hpo.training.device_cache import DeviceCache
from hpo.training.inputs import Pixels, predict
from hpo.training.learner import create_learner
from tests.support.backbones import built_backbone
from tests.support.training import DEVICES, after_steps, built, sample


def test_a_state_holds_the_trained_weights_and_the_changed_statistics_alone():
    made = built_backbone("resnet", freeze=0.6)
    before, held_at_first = (
        {name: tensor.clone() for name, tensor in made.network.state_dict().items()},
        set(made.weights()),
    )
    after_steps(create_learner(made), 3)
    changed = {name for name, tensor in made.network.state_dict().items() if not tensor.equal(before[name])}
    assert set(made.weights()) == changed < set(before)
    assert {name.rpartition(".")[2] for name in changed - held_at_first} == {
        "running_mean",
        "running_var",
        "num_batches_tracked",
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["dinov2", "resnet", "test_vit"])
def test_a_backbone_that_stays_on_the_device_is_read_once_and_is_not_changed_by_training(kind, device, monkeypatch):
    loader = BatchLoader(sample(), torch.device(device))
    loader.cache = DeviceCache(1e9)
    first = built_backbone(kind, loader, freeze=0.5, hflip=True)
    before = {name: tensor.clone() for name, tensor in first.network.state_dict().items()}
    after_steps(create_learner(first), 2)
    for module in ("training.model", "models.network"):
        monkeypatch.setattr(f"hpo.{module}.deserialise", None)
    second = built_backbone(kind, loader, freeze=0.5)
    torch.testing.assert_close(second.network.state_dict(), before, rtol=0, atol=0)
    assert 0 < len(second.changed_tensors()) < len(before)


@pytest.mark.parametrize(("device", "batches"), [("cpu", [32] * 6), ("meta", [192])])
def test_only_a_cpu_predicts_in_the_training_batch(device, batches):
    model = built(device=device)
    found = predict(model, Pixels(model), model.loader.rows("train"), torch.float32)
    assert [len(logits) for _, logits in found] == batches


@pytest.mark.parametrize("kind", [torch.nn.BatchNorm1d, torch.nn.BatchNorm2d])
def test_a_frozen_batch_norm_of_any_kind_keeps_its_statistics(kind):
    model = built()
    model.network.frozen_norm = kind(2).requires_grad_(False)
    create_learner(model).advance()
    assert model.network.training and not model.network.frozen_norm.training
