import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from hpo.training.optimizer import Optimizer
from tests.support.training import card

LR, DECAY = 0.01, 0.1
TORCHS = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": partial(optim.SGD, momentum=0.9, nesterov=True),
    "rmsprop": partial(optim.RMSprop, momentum=0.9),
}


def network_optimizer_and_copy(name):
    torch.manual_seed(0)
    sizes = [(6, 8), (8, 12), (12, 8), (8, 12), (12, 3)]
    network = nn.Sequential(*(module for size in sizes for module in (nn.Linear(*size), nn.LayerNorm(size[1]))))
    config = card(optimizer=name, lr=LR, weight_decay=DECAY).config
    return network, Optimizer(network, config), copy.deepcopy(network)


def groups(weights):
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": DECAY},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0},
    ]


def step_both(network, ours, reference, theirs):
    for _ in range(4):
        for weight, other in zip(network.parameters(), reference.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        ours.step(torch.tensor(0.5))
        for optimizer in theirs:
            optimizer.step()


@pytest.mark.parametrize("name", TORCHS)
def test_steps_equal_torchs_and_only_matrices_decay(name):
    network, ours, reference = network_optimizer_and_copy(name)
    step_both(network, ours, reference, [TORCHS[name](groups(list(reference.parameters())), lr=LR / 2)])
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_muon_equals_torchs_on_hidden_matrices_and_leaves_the_rest_to_adamw():
    network, ours, reference = network_optimizer_and_copy("muon")
    before = copy.deepcopy(reference.state_dict())
    hidden = [reference[index].weight for index in (2, 4, 6)]
    rest = [weight for weight in reference.parameters() if weight not in set(hidden)]
    muon = optim.Muon(hidden, lr=LR / 2, weight_decay=DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    step_both(network, ours, reference, [muon, optim.AdamW(groups(rest), lr=LR / 2)])
    for name, weight in network.state_dict().items():
        theirs = reference.state_dict()[name]
        assert (weight - theirs).norm() < 0.05 * (theirs - before[name]).norm(), name  # Theirs is in bf16.


def test_rmsprop_without_momentum_equals_torchs():
    network, _, reference = network_optimizer_and_copy("rmsprop")
    ours = Optimizer(network, card(optimizer="rmsprop", lr=LR, weight_decay=DECAY, momentum=0).config)
    step_both(network, ours, reference, [optim.RMSprop(groups(list(reference.parameters())), lr=LR / 2)])
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_a_frozen_model_is_refused_in_words():
    with pytest.raises(ValueError, match="nothing to train"):
        Optimizer(nn.Linear(2, 2).requires_grad_(False), card().config)
