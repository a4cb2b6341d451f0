"""Makes the bundled sample: `python -m hpo.datasets.sample.make FOLDER_WITH_THE_IDX_FILES`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from hpo.datasets.builtin import read_idx
from hpo.datasets.splitting import cut


def make(folder: Path, destination: Path) -> None:
    arrays: dict[str, Any] = {}
    for split, part, per_class in (("train", "train", 700), ("test", "t10k", 150)):
        images, labels = read_idx(folder, part)
        _, chosen = cut(np.arange(len(labels)), labels, [per_class] * 10, seed=0)
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen].astype(np.uint8)}
    np.savez_compressed(destination, **arrays)


if __name__ == "__main__":
    make(Path(sys.argv[1]), Path(__file__).with_name("fashion_mnist.npz"))
