"""How well other shots of a scene are found, and what that costs.

    python -m experiments.accuracy.shots FOLDER...

For the images under each folder it prints the share that the search joins to another as they are, which is an upper
bound on the false matches, the largest group, and the time for each image. It then makes four turned crops of each of
300 images, and prints the share of those crops that end up with all three of their siblings.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hpo.datasets.decoding import opened, to_square, upright
from hpo.datasets.readers.listing import list_files
from hpo.datasets.source import no_progress
from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.models.backbones.published import fetch_catalogued
from hpo.vision.shots.features import EarlyFeatures
from hpo.vision.shots.neighbours import group_shots

SIZE, SCENES, SHOTS = 128, 300, 4
CROPS = {"10°, 75 to 90%": (10, 0.75, 0.9), "20°, 60 to 85%": (20, 0.6, 0.85)}
"""The largest turn, and the range of a crop's side."""


def read(file: Path) -> Image.Image:
    with opened(file) as image:
        return upright(image, 2 * SIZE, 3, None)


def turned_crop(image: Image.Image, rng: random.Random, degrees: float, least: float, most: float) -> Image.Image:
    turned, side = image.rotate(rng.uniform(-degrees, degrees), Image.Resampling.BICUBIC), rng.uniform(least, most)
    left, top = rng.uniform(0, 1 - side), rng.uniform(0, 1 - side)
    return turned.crop(tuple(np.multiply((left, top, left + side, top + side), 2 * image.size)))


def search(images, features_of: EarlyFeatures) -> tuple[np.ndarray, float]:
    """Each image's group, and the seconds of the search."""
    pixels = np.stack([to_square(image, SIZE, "squash") for image in images])
    began = time.perf_counter()
    features = torch.cat([features_of(pixels[start : start + 64]) for start in range(0, len(pixels), 64)])
    return group_shots(features, pixels, np.arange(len(pixels)), no_progress), time.perf_counter() - began


def measure(files: list[Path], features_of: EarlyFeatures) -> dict[str, str]:
    groups, seconds = search(map(read, files), features_of)
    sizes = np.bincount(groups)
    row = {"images": f"{len(files):,}", "joined": f"{np.mean(sizes[groups] > 1):.1%}", "largest": str(sizes.max())}
    row["ms an image"] = f"{1000 * seconds / len(files):.1f}"
    rng = random.Random(0)
    scenes = [read(file) for file in rng.sample(files, SCENES)]
    for name, ranges in CROPS.items():
        crops = (turned_crop(scene, rng, *ranges) for scene in scenes for _ in range(SHOTS))
        by_scene = search(crops, features_of)[0].reshape(SCENES, SHOTS)
        row[name] = f"{np.mean((by_scene == by_scene[:, :1]).all(axis=1)):.0%}"
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    early_features = EarlyFeatures(fetch_catalogued(DINOV2_SMALL, print))
    for number, folder in enumerate(parser.parse_args().folders):
        row = {"set": folder.name, **measure([folder / image for image in list_files(folder).images], early_features)}
        print(*([f"| {' | '.join(row)} |"] if number == 0 else []), f"| {' | '.join(row.values())} |", sep="\n")
