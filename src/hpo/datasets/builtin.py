"""Reads the built-in datasets: the bundled Fashion-MNIST sample, and torchvision's MNISTs, CIFARs and SVHN."""

import gzip
import socket
import sys
import zlib
from contextlib import redirect_stdout
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from hpo.config.datasets import SAMPLE
from hpo.core.errors import InputError
from hpo.core.hashing import digest
from hpo.datasets.arrays import PixelFile, Pixels, Rows
from hpo.datasets.cache import Index, cache_folder, cached_pixels, require_room
from hpo.datasets.decoded import DecodedImages
from hpo.datasets.decoding import from_array, to_pixels
from hpo.datasets.duplicates import ImageKeys
from hpo.datasets.source import TORCHVISION, Annotations, ProgressCallback, Source

_DIGITS = [str(digit) for digit in range(10)]
_GARMENTS = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
_CLASSES = {SAMPLE: _GARMENTS, "fashion_mnist": _GARMENTS, "mnist": _DIGITS, "svhn": _DIGITS}
_DOWNLOAD_TIMEOUT_SECONDS = 30

_PixelsAndLabels = tuple[Pixels, Rows]


def read_builtin(name: str, source: Source, progress: ProgressCallback) -> DecodedImages:
    """Reads a built-in dataset with its published train and test splits, resized if `source` asks for that."""
    classes = _CLASSES.get(name, [])
    if name == SAMPLE:
        with files("hpo.datasets.sample").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
            train, test = ((arrays[f"{part}_images"], arrays[f"{part}_labels"]) for part in ("train", "test"))
    elif name.endswith("mnist") and source.root and any(source.root.glob("train-images-idx3-ubyte*")):
        train, test = read_idx(source.root, "train"), read_idx(source.root, "t10k")
    else:
        sets = _torchvision(name, source.root)
        train, test = map(_arrays, sets)
        classes = classes or list(sets[0].classes)

    pixels = np.ascontiguousarray(np.concatenate([train[0], test[0]]))
    content_digest = digest(pixels.data)
    rows = np.arange(len(pixels))
    labels = np.concatenate([train[1], test[1]]).astype(np.int64)
    splits = {"train": rows[: len(train[0])], "test": rows[len(train[0]) :]}
    resized = _resized(pixels, content_digest, source, progress)
    return DecodedImages(resized, Annotations(labels, classes, splits), content_digest, ImageKeys.of_array(pixels))


def read_idx(folder: Path, part: str) -> _PixelsAndLabels:
    """Reads the `train` or `t10k` part of MNIST or Fashion-MNIST from the published IDX files, gzipped or not."""

    def payload(name: str, header_bytes: int) -> Pixels:
        plain = folder / name
        content = plain.read_bytes() if plain.exists() else gzip.decompress((folder / f"{name}.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    try:
        labels = payload(f"{part}-labels-idx1-ubyte", 8).astype(np.int64)
        return payload(f"{part}-images-idx3-ubyte", 16).reshape(len(labels), 28, 28, 1), labels
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"The '{part}' files in {folder} are missing or damaged: {error}. Copy them again.") from None


def _torchvision(name: str, root: Path | None) -> list[Any]:
    """torchvision's train and test datasets, read from `root` or else downloaded to the cache."""
    import torchvision.datasets

    dataset = getattr(torchvision.datasets, TORCHVISION[name])
    parts = [{"split": "train"}, {"split": "test"}] if name == "svhn" else [{"train": True}, {"train": False}]
    if root is not None:
        try:
            return [dataset(root, download=False, **part) for part in parts]
        except (RuntimeError, OSError, ValueError, AssertionError) as error:  # A truncated file raises the last two.
            raise InputError(
                f"{root} holds no complete copy of {name}. Name the folder that torchvision was given as its "
                "root, or remove data.root to download it."
            ) from error

    folder = cache_folder() / "datasets"
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever.
    try:
        with FileLock(folder / f"{name}.lock"), redirect_stdout(sys.stderr):
            return [dataset(folder, download=True, **part) for part in parts]
    except (RuntimeError, OSError, HTTPException) as error:
        raise InputError(
            f"{name} could not be downloaded to {folder}: {(str(error).strip() or repr(error)).splitlines()[-1]}\n"
            f"Check the network, set data.root to an existing copy, or use {SAMPLE}, which needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _arrays(dataset: Any) -> _PixelsAndLabels:
    pixels = np.asarray(dataset.data)
    if hasattr(dataset, "labels"):  # Only SVHN has `labels`, and only SVHN stores its channels first.
        return pixels.transpose(0, 2, 3, 1), np.asarray(dataset.labels)
    return pixels.reshape(*pixels.shape[:3], -1), np.asarray(dataset.targets)


def _resized(pixels: Pixels, content_digest: str, source: Source, progress: ProgressCallback) -> Pixels | PixelFile:
    size, channels = source.image_size or pixels.shape[1], source.channels or pixels.shape[3]
    if (size, size, channels) == pixels.shape[1:]:
        return pixels

    def resize(pixels_file: IO[bytes]) -> Index:
        require_room((len(pixels), size, size, channels))
        for image in progress(pixels, len(pixels), "Resizing images"):
            pixels_file.write(to_pixels(from_array(image), size, channels).tobytes())
        return {"shape": [len(pixels), size, size, channels]}

    return cached_pixels(digest(content_digest, size, channels), "resized", resize)[0]
