import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from hpo.training.optimizer import RULES, Optimizer
from hpo.training.out_of_memory import OutOfMemoryPolicy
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
        ours.step(0.5)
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
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=0, atol=0)


class FailingAllocation(TorchDispatchMode):
    """Runs out of memory once, at the operation with this index among those that make new tensors."""

    def __init__(self, index):
        super().__init__()
        self.left = index

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not (operation._schema.is_mutable or operation.is_view):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("found_inf", [None, torch.zeros(())], ids=["fp32", "fp16"])
@pytest.mark.parametrize("name", RULES)
def test_whichever_allocation_fails_the_update_is_applied_once(name, found_inf):
    def after_one_step(failure):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2).double())
        ours = Optimizer(network, card(optimizer=name, lr=LR, weight_decay=DECAY).config)
        ours.found_inf = found_inf
        for weight in network.parameters():
            weight.grad = torch.randn_like(weight)
        with failure:
            OutOfMemoryPolicy(ours, batch_size=2).update(lambda: ours.step(1.0))
        return network.state_dict() | ours.state_dict()

    expected = after_one_step(FailingAllocation(-1))
    for index in itertools.count():
        failure = FailingAllocation(index)
        torch.testing.assert_close(after_one_step(failure), expected)
        if failure.left >= 0:
            break


def test_a_frozen_model_is_refused_in_words():
    with pytest.raises(ValueError, match="nothing to train"):
        Optimizer(nn.Linear(2, 2).requires_grad_(False), card().config)
