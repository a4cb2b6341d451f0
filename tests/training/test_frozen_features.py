import os

import torch

from hpo.models.backbones.splitting import HEAD, NetworkSplit
from hpo.training.batch_loader import BatchLoader
from hpo.training.frozen_features import FrozenFeatures
from tests.support.processes import wait_for
from tests.support.training import card, sample


def test_two_workers_that_need_the_same_features_divide_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_CACHE", str(tmp_path))

    def work(name, other):
        def frozen(rows):
            with (tmp_path / name).open("a") as log:
                print(*rows.tolist(), file=log)
            wait_for((tmp_path / other).exists, seconds=20)  # Which it never would, if the other worker only waited.
            return rows[:, None].float()

        split, loader = NetworkSplit(HEAD, frozen, None, (1,)), BatchLoader(sample(), torch.device("cpu"))
        features = FrozenFeatures(torch.nn.Identity(), split, card(), "", loader, lambda rows: rows, torch.float32)
        found = [features.get(rows, 16, range(96), lambda: None) for rows in torch.arange(96).split(16)]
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
