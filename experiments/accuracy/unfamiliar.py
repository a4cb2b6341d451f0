"""Which images a sweep's winner marks as unfamiliar: its own test images, noise, blank images and those of other sets.

    python -m experiments.accuracy.unfamiliar SWEEP... --others FOLDER...

Each SWEEP was run on a folder that has `test`. A FOLDER of the same name as the sweep is skipped for it.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

import hpo

OWN_IMAGES, OTHER_IMAGES = 500, 50


def some_of(folder, count):
    files = sorted(Path(folder, "test").glob("*/*"))
    return random.Random(1).sample(files, min(count, len(files)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--others", type=Path, nargs="+", required=True)
    options, rng = parser.parse_args(), np.random.default_rng(1)
    made = {
        "Noise": [
            Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in range(32, 512, 24)
        ],
        "Blank": [Image.new("RGB", (99, 99), colour) for colour in ("black", "white", "grey", "navy", "green", "pink")],
    }
    others = made | {folder.name: some_of(folder, OTHER_IMAGES) for folder in options.others}
    print("| Sweep | Winner | Own |", " | ".join(others), "|\n|---|---|" + "--:|" * (len(others) + 1))
    for sweep in map(hpo.open_sweep, options.sweeps):
        classifier, own = hpo.load_model(sweep.folder), Path(sweep.snapshot.record.settings.data.path)
        cells = []
        for name, images in {"own": some_of(own, OWN_IMAGES), **others}.items():
            marks = () if name == own.name else (each.unfamiliar for each in classifier.predict(images))
            cells.append(f"{100 * fmean(marks):.{int(name == 'own')}f}" if marks else "")
        winner = " ".join(str(sweep.best.params.get(name, "")) for name in ("model", "freeze"))
        print(f"| {sweep.name} | {winner} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
