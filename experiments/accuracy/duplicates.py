"""How well copies are found, and what that costs.

    python -m experiments.accuracy.duplicates FOLDER...

For the images under each folder it prints how many are matched with another as they are, which is an upper bound on the
false matches, and the largest set of copies. Then it adds edited copies of 200 of them, one kind of edit at a time, and
prints the share that is found. With --time, it also times reading the folder into an empty cache.
"""

import argparse
import io
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from hpo.datasets.decoding import opened, upright
from hpo.datasets.duplicates import ImageKeys, PixelKeys, connect
from hpo.datasets.loading import load
from hpo.datasets.readers.listing import list_files
from hpo.datasets.signatures import thumbnail
from hpo.datasets.source import Source

EDITED_IMAGES = 200


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def scaled(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(factor * image.width), round(factor * image.height)), Image.Resampling.BILINEAR)


EDITS = {
    "JPEG 40": lambda image: as_jpeg(image, 40),
    "size x0.75": lambda image: scaled(image, 0.75),
    "size x0.5": lambda image: scaled(image, 0.5),
    "turned": lambda image: image.transpose(Image.Transpose.TRANSVERSE),
    "light +20%": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "colour +40%": lambda image: ImageEnhance.Color(image).enhance(1.4),
    "crop 2%": lambda image: image.crop((0.02 * image.width, 0, image.width, 0.98 * image.height)),
}


def read(file: Path) -> Image.Image:
    with opened(file) as image:
        return upright(image, 224, 3, None)


def keys_of(images) -> ImageKeys:
    keys = PixelKeys()
    for image in images:
        keys.add(image.tobytes(), thumbnail(image))
    nameless = np.zeros(len(keys.hashes), np.uint64)
    return ImageKeys(np.array(keys.hashes, np.uint64), keys.signatures(), nameless, nameless, nameless)


def copies_in(*parts: ImageKeys) -> np.ndarray:
    keys = ImageKeys(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    return connect(len(keys.pixels), keys.lookalikes())


def matches(folder: Path) -> dict[str, str]:
    files = [folder / image for image in list_files(folder).images]
    keys = keys_of(map(read, files))
    sizes = np.bincount(copies_in(keys))
    row = {"images": f"{len(files):,}", "matched": f"{sizes[sizes > 1].sum():,}", "largest": str(sizes.max())}
    originals = random.Random(0).sample(range(len(files)), EDITED_IMAGES)
    images = [read(files[index]) for index in originals]
    for name, edit in EDITS.items():
        copies = copies_in(keys, keys_of(map(edit, images)))
        row[name] = f"{np.mean(copies[originals] == copies[len(files) :]):.1%}"
    return row


def cost(folder: Path) -> dict[str, str]:
    """The seconds of a whole `load`, and those of the same images' thumbnails, signatures and search."""
    source = Source(path=folder, splits={"train": ["**/<class>/*"]})
    with tempfile.TemporaryDirectory() as os.environ["HPO_CACHE"]:
        began = time.perf_counter()
        images = load(source)
        reading = time.perf_counter() - began
    keys, finding = PixelKeys(), 0.0
    for file in images.inventory.manifest.files():
        image = read(Path(file))
        began = time.perf_counter()
        keys.add(b"", thumbnail(image))
        finding += time.perf_counter() - began
    began = time.perf_counter()
    images.inventory.record.keys.lookalikes()
    finding += time.perf_counter() - began
    return {"reading": f"{reading:.1f} s", "of that, copies": f"{finding:.1f} s"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--time", action="store_true", help="Also time each folder. It needs class folders.")
    arguments = parser.parse_args()
    for number, folder in enumerate(arguments.folders):
        row = {"set": folder.name, **matches(folder), **(cost(folder) if arguments.time else {})}
        print(*([f"| {' | '.join(row)} |"] if number == 0 else []), f"| {' | '.join(row.values())} |", sep="\n")
