"""Real models' held-out probabilities, which experiments/accuracy/held_out.py has written.

The labels are those of TensorFlow's flower photos (CC BY 2.0) and of Thung and Yang's TrashNet (MIT licence).
"""

from pathlib import Path

import numpy as np

SETS = ("flowers", "trash")


def held_out(name):
    """The (model, image, class) probabilities of two models, and the labels."""
    with np.load(Path(__file__).with_suffix(".npz")) as arrays:
        return arrays[name].astype(np.float32), arrays[f"{name}_labels"].astype(np.int64)
