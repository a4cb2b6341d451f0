"""Peak memory of decoding an image folder, and of a worker that trains on it, as the folder grows.

    python -m experiments.speed.memory /usr/share/datasets/fashion-mnist

The argument is a folder with Fashion-MNIST's four IDX files. Its pictures are written as PNG files;
past the 70,000th they repeat, mirrored. Needs Linux, and 5.5 GB in the temporary folder.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from hpo.datasets.builtin import read_idx
from hpo.datasets.loading import load
from hpo.datasets.source import Source

# The smallest of networks, so that the data's share of the memory is plain to see.
NETWORK = {"model": "vit", "dim": 32, "depth": 1, "heads": 2, "patch_size": 16, "epochs": 1}


def write_pictures(idx_folder, root, count):
    pixels, labels = map(np.concatenate, zip(read_idx(idx_folder, "train"), read_idx(idx_folder, "t10k"), strict=True))
    for label in set(labels):
        (root / str(label)).mkdir(parents=True)
    for number in range(count):
        lap, row = divmod(number, len(pixels))
        picture = pixels[row, :, :: -1 if lap % 2 else 1, 0]
        Image.fromarray(picture).save(root / str(labels[row]) / f"{number}.png", compress_level=1)


def decode(root, image_size):
    return load(Source(path=root, image_size=image_size, channels=3))


def train(images):
    """What a worker does with the image set that it is sent: one epoch and its validation."""
    import torch

    from hpo.core.hyperparameter import defaults_of
    from hpo.models.architectures import declarations_of
    from hpo.models.card import ModelAssets, ModelCard
    from hpo.training.batch_loader import BatchLoader
    from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
    from hpo.training.learner import create_learner, train_epoch, validate
    from hpo.training.model import Model

    torch.set_num_threads(1)
    config = defaults_of({**TRAINING, **OPTIMIZERS["adamw"], **declarations_of("vit")}) | NETWORK
    card = ModelCard(config, images.classes, images.image_size, images.channels, images.mean, images.std)
    learner = create_learner(Model(card, ModelAssets(), BatchLoader(images, torch.device("cpu")), seed=0))
    train_epoch(learner)
    with learner.predicting():
        return validate(learner)[0].metrics["val_accuracy"]


def with_peak(work, *arguments):
    """Returns the result, and the most that this process ever had resident, mapped files included, in MB."""
    result = work(*arguments)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return result, int(status["VmHWM"].split()[0]) * 1024 / 1e6


def in_fresh_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak, work, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("idx_folder", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--image-size", type=int, default=128)
    options = parser.parse_args()

    print("| Images | Decoded pixels | Peak while decoding | Peak of a training worker | Validation accuracy |")
    print("|--:|--:|--:|--:|--:|")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HPO_CACHE"] = f"{scratch}/cache"
            write_pictures(options.idx_folder, root := Path(scratch, "images"), count)
            images, decoding = in_fresh_process(decode, root, options.image_size)
            accuracy, training = in_fresh_process(train, images)
        sizes = " | ".join(f"{size:,.0f} MB" for size in (images.pixels.nbytes / 1e6, decoding, training))
        print(f"| {count:,} | {sizes} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    main()
