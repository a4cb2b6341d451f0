import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, update_bn

from hpo.training.averaging import WeightAverage
from tests.support.training import after_epoch, learner_of, sample


@pytest.mark.parametrize("is_cpu", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_the_average_and_its_batch_norm_are_those_of_torchs_swa_utils(is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    network = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    ours, batches = WeightAverage(network), list(torch.randn(3, 8, 4))
    reference = AveragedModel(network, avg_fn=lambda old, new, count: old.lerp(new, 9 / (count + 9)))
    for step in range(1, 20):
        for weight in network.parameters():
            weight.data.add_(torch.randn_like(weight))
        ours.update(torch.tensor(ours.decay(step - 1)))
        reference.update_parameters(network)
    update_bn(batches, reference)

    trained = copy.deepcopy(network.state_dict())
    with ours.applied(lambda: [network(batch) for batch in batches]):
        torch.testing.assert_close(network.state_dict(), reference.module.state_dict())
    torch.testing.assert_close(network.state_dict(), trained, rtol=0, atol=0)


def test_a_fixed_length_trial_may_average_which_changes_its_score_but_not_its_training():
    settings = {"images": sample(500), "schedule": "constant", "optimizer": "muon", "lr": 0.02, "batch_size": 8}
    learners = (learner_of(weight_averaging=choice, **settings) for choice in (None, True))
    plain, averaged = ([after_epoch(each) for _ in range(3)][-1] for each in learners)
    assert averaged["train_loss"] == plain["train_loss"]
    assert averaged["val_loss"] < plain["val_loss"]
