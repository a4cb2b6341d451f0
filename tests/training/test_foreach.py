import pytest
import torch

from tests.support.training import losses, sample, trainer

USED = ["_foreach_lerp", "_foreach_lerp_", "_foreach_mul_", "_foreach_add_", "_foreach_copy_"]


@pytest.mark.parametrize("private", [{}, dict.fromkeys(USED, lambda: None)], ids=["removed", "other arguments"])
def test_muon_and_averaging_train_the_same_if_torchs_private_functions_change(private, monkeypatch):
    settings = {"images": sample(96), "optimizer": "muon", "weight_averaging": True, "weight_decay": 0.1}
    expected = losses(trainer(precision="fp32", **settings), (1, 2))
    monkeypatch.setattr("hpo.training.foreach.torch", type("ChangedTorch", (), private))
    torch.testing.assert_close(losses(trainer(precision="fp32", **settings), (1, 2)), expected)
