"""How fast 224 px images come from the cache file, and how long a training loop waits for them. Linux only.

python -m experiments.speed.reading FOLDER [--device cuda]

Writes a temporary file of 2 GB in FOLDER. Needs none of Ray, Optuna and MLflow.
"""

import argparse
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import torch

from experiments.speed import stand_in
from hpo.datasets.arrays import PixelFile
from hpo.datasets.image_set import ImageSet
from hpo.devices.setup import set_up_device
from hpo.training.batch_loader import BatchLoader

BATCH_SIZE, BATCHES, STEP_SECONDS, PASSES, LONGEST_PASS_SECONDS = 128, 100, 0.04, 3, 4
SHAPE = (BATCH_SIZE * BATCHES, 224, 224, 3)


def read_ahead(path: Path, batches: list[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    images = ImageSet("noise", PixelFile(path, SHAPE), np.zeros(SHAPE[0], np.int64), {}, [], [], [], "")
    loader = BatchLoader(images, device, memory_fraction=0)
    loader.expect(batches)
    return (loader.batch(rows) for rows in batches)


def memory_map(path: Path, batches: list[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    """On the training thread, and without keeping the pages, so that the process does not grow to the file's size."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)
    whole = np.frombuffer(mapped, np.uint8).reshape(SHAPE)
    for rows in batches:
        yield torch.from_numpy(whole[rows.numpy()]).to(device)
        mapped.madvise(mmap.MADV_DONTNEED)


def set_cached(path: Path, cached: bool) -> None:
    with path.open("rb") as file:
        while cached and file.read(2**24):
            pass
        if not cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed_pass(reader, path: Path, device: torch.device, *, cached: bool, step_seconds: float) -> tuple[float, float]:
    """The images per second, and the fraction of the time that is spent outside the steps."""
    set_cached(path, cached)
    began, steps = time.perf_counter(), []
    for _ in reader(path, torch.randperm(SHAPE[0]).split(BATCH_SIZE), device):
        steps.append(timeit(lambda: stand_in.step(step_seconds), number=1))
        if time.perf_counter() - began > LONGEST_PASS_SECONDS:
            break
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return BATCH_SIZE * len(steps) / seconds, 1 - sum(steps) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the disk to be measured")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    device = set_up_device(1, options.device == "cuda")
    print("| File | Reader | Images/s | With steps | The loop waits |\n|---|---|--:|--:|--:|")
    with tempfile.NamedTemporaryFile(dir=options.folder) as file:
        for _ in range(BATCHES):
            file.write(np.random.default_rng().bytes(np.prod(SHAPE) // BATCHES))
        file.flush()
        os.fsync(file.fileno())
        for cached in (False, True):
            for reader in (memory_map, read_ahead):
                run = partial(timed_pass, reader, Path(file.name), device, cached=cached)
                (alone, _), (with_steps, waiting) = (
                    np.median([run(step_seconds=seconds) for _ in range(PASSES)], axis=0)
                    for seconds in (0, STEP_SECONDS)
                )
                print(
                    f"| {'cached' if cached else 'uncached'} | {reader.__name__.replace('_', ' ')} "
                    f"| {alone:,.0f} | {with_steps:,.0f} | {waiting:.1%} |",
                    flush=True,
                )
    steps_alone = timeit(lambda: stand_in.step(STEP_SECONDS), number=BATCHES)
    print(f"\nThe steps alone, with no reading: {SHAPE[0] / steps_alone:,.0f} images/s")


if __name__ == "__main__":
    main()
