"""Image folders made of real pictures, tidy and as people really have them."""

import numpy as np
from PIL import Image, ImageEnhance

from tests.support.sweeps import GARMENTS, garments


def class_folders(root, counts, size=28):
    """`counts` gives the number of pictures by folder, such as {"train/cat": 5}. No two are alike."""
    pictures = iter(np.concatenate([garments(label, 300) for label in GARMENTS.values()]))
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(next(pictures)).resize((size, size)).save(root / folder / f"{number}.png")
    return root


def _sideways(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "Turn it a quarter clockwise to show it."
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def _sixteen_bit(image, path):
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path)


def _as(mode, **options):
    return lambda image, path: image.convert(mode).save(path, **options)


WAYS_TO_SAVE = {
    "grey.png": _as("L"),
    "colour.JPG": _as("RGB", quality=95),
    "cmyk.jpeg": _as("CMYK", quality=95),
    "palette.PNG": _as("P"),
    "alpha.png": _as("RGBA"),
    "grey alpha.png": _as("LA"),
    "lossless.WebP": _as("RGB", lossless=True),
    "windows.bmp": _as("RGB"),
    "scan.TIF": _as("RGB"),
    "deep.png": _sixteen_bit,
    "deep.tiff": _sixteen_bit,
    "横向き.jpg": _sideways,
    "sideways.tiff": _sideways,
}
MESSY_CLASSES = {"007": 1, "sandále": 5, "NA bag": 8}


def messy_folder(root):
    """Splits in odd spellings, every way to save, mixed sizes, clutter, a link and one corrupt file."""
    ways = list(WAYS_TO_SAVE.items())
    for name, label in MESSY_CLASSES.items():
        pictures = iter(garments(label, 60))
        for split, count in {"Train": 27, "valid": 0 if label == 5 else 8, "TEST": 13}.items():
            for number in range(count):
                (folder := root / split / name).mkdir(parents=True, exist_ok=True)
                file_name, save = ways[number % len(ways)]
                size = [(28, 28), (40, 32), (64, 70)][number % 3]
                save(Image.fromarray(next(pictures)).resize(size), folder / f"{number} {file_name}")
    bags = root / "Train" / "NA bag"
    (bags / "0 grey.png").rename(root.parent / "elsewhere.png")
    (bags / "link.png").symlink_to(root.parent / "elsewhere.png")
    (bags / "cut short.jpg").write_bytes((bags / "1 colour.JPG").read_bytes()[:-200])
    for clutter in ("Thumbs.db", "notes.txt", ".DS_Store", "._1.jpg", ".ipynb_checkpoints/1.png", "../__MACOSX/1.png"):
        (bags / clutter).parent.mkdir(exist_ok=True)
        (bags / clutter).write_text("clutter")
    return root


def collages(count, seed=0):
    """Colour pictures of 84 px that are as unlike each other as photos are: each has nine garments in nine tints."""
    rng = np.random.default_rng(seed)
    pieces = np.concatenate([garments(label, 100) for label in range(10)])
    tiles = pieces[rng.integers(len(pieces), size=(count, 3, 3))][..., None] * rng.uniform(
        0.2, 1, (count, 3, 3, 1, 1, 3)
    )
    return [Image.fromarray(each) for each in tiles.swapaxes(2, 3).reshape(count, 84, 84, 3).astype(np.uint8)]


def save_collages(root, paths, seed=0):
    for path, image in zip(paths, collages(len(paths), seed), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / path)
    return root


def shots_of(image, count, rng):
    """Crops of a picture, each turned a little and lit otherwise."""
    shots = []
    for _ in range(count):
        turned, side = image.rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC), rng.uniform(0.8, 0.9) * image.width
        left, top = rng.uniform(0, image.width - side, 2)
        crop = turned.resize(image.size, Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
        shots.append(ImageEnhance.Brightness(crop).enhance(rng.uniform(0.6, 1.1)))
    return shots


def save_shots(root, scenes, shots):
    """Two classes that mean nothing. Returns each file's scene by its path, whose name does not tell."""
    rng, scene_of = np.random.default_rng(0), {}
    for scene, image in enumerate(collages(scenes)):
        (folder := root / "ab"[scene % 2]).mkdir(parents=True, exist_ok=True)
        for shot in shots_of(image, shots, rng):
            shot.save(path := folder / f"{rng.integers(2**48):012x}.png")
            scene_of[str(path)] = scene
    return scene_of
