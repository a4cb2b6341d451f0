import pytest
import torch

from hpo.training.step import LossScaler
from tests.support.training import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_the_loss_scale_and_the_gradients_follow_torchs_grad_scaler(device):
    ours, theirs = LossScaler(torch.device(device)), torch.amp.GradScaler(device)
    ours.steps_without_overflow.fill_(1998)
    theirs.load_state_dict(theirs.state_dict() | {"_growth_tracker": 1998})
    weight = torch.ones(2, device=device, requires_grad=True)
    holder, scales = type("Holder", (), {"param_groups": [{"params": [weight]}]})(), []
    for value in (1.0, 2.0, 3.0, torch.inf, 4.0):
        (weight.grad,) = torch.autograd.grad(theirs.scale((weight * value).sum()), weight)
        gradient = weight.grad.clone()
        theirs.unscale_(holder)
        theirs.update()
        assert ours.unscale([gradient]) == (value == torch.inf)
        assert gradient.tolist() == weight.grad.tolist() == [value] * 2
        assert ours.scale == theirs.get_scale()
        scales.append(float(ours.scale) / 2**16)
    assert scales == [1, 2, 2, 1, 1]
