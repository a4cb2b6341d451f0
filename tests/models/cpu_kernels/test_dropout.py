import pytest
import torch

from hpo.models.cpu_kernels.dropout import dropout


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.99])
def test_dropout_drops_its_rate_and_scales_the_rest_as_torch_does(rate):
    torch.manual_seed(0)
    x = torch.ones(1001, 999, requires_grad=True)
    y = dropout(x, rate)
    y.sum().backward()
    dropped = (y == 0).flatten().float()
    assert dropped.mean().item() == pytest.approx(rate, abs=2e-3)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert torch.equal(x.grad, y)
    for lag in (1, 2, 3, 4, 999):
        assert abs(torch.corrcoef(torch.stack([dropped[lag:], dropped[:-lag]]))[0, 1]) < 0.01


def test_masks_follow_torchs_seed():
    def masks():
        torch.manual_seed(3)
        return [dropout(torch.ones(999), 0.5) for _ in range(2)]

    first, second = masks()
    assert not torch.equal(first, second)
    torch.testing.assert_close(masks(), [first, second])
