import pytest
import torch
from torch.optim import lr_scheduler

from hpo.training.optimizer import lr_factor

TORCHS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 40),
    "step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20, 30]),
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
}


@pytest.mark.parametrize("name", TORCHS)
def test_after_a_linear_warm_up_it_follows_torchs_schedule(name):
    factors = [lr_factor({"epochs": 11, "warmup_epochs": 1, "schedule": name}, step, 4) for step in range(44)]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, expected = TORCHS[name](optimizer), [0.25, 0.5, 0.75, 1]
    for _ in range(40):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert factors == pytest.approx(expected)


def test_a_warm_up_longer_than_the_trial_is_cut_to_it():
    assert lr_factor({"epochs": 2, "warmup_epochs": 5, "schedule": "cosine"}, 7, 4) == 1
