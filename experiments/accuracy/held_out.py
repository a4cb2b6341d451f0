"""Writes the probabilities on which the tests resample `export --recall`, `--accuracy` and `compare`.

    python -m experiments.accuracy.held_out tests/support/held_out.npz FOLDER...

Each FOLDER is a set that `sets.py` has laid out. Of up to 2,000 of its training images, the file gets the labels, and
the leave-one-out probabilities of a ridge head on each of two backbones.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch

from experiments.accuracy.distillation import SIZE, pixels, read
from hpo.models.backbones.catalogue import MOBILENET_LARGE, VIT_TINY
from hpo.training.ridge_regression import fit_ridge


@torch.no_grad()
def probabilities(model: str, files: list[Path], labels: torch.Tensor) -> np.ndarray:
    name = model.removeprefix("timm/")
    network = timm.create_model(name, True, num_classes=0, **({"img_size": SIZE} if "vit" in name else {})).eval()
    features = torch.cat([network(batch) for batch in pixels(files, name).split(16)])
    head = fit_ridge(features, labels, torch.ones(labels.max() + 1), torch.arange(len(labels)), hold_out_all=True)
    positions, logits = head.held_out
    return logits[positions.argsort()].softmax(dim=1).half().numpy()


if __name__ == "__main__":
    arrays = {}
    for folder in map(Path, sys.argv[2:]):
        files, labels = read(folder, "train")
        arrays[f"{folder.name}_labels"] = labels.numpy().astype(np.uint8)
        arrays[folder.name] = np.stack([probabilities(model, files, labels) for model in (VIT_TINY, MOBILENET_LARGE)])
    np.savez_compressed(sys.argv[1], **arrays)
