"""A user's builder file, and a sweep that uses it."""

from tests.support.sweeps import small_sweep

NETS = """\
from torch import nn


def build(channels, num_classes, hidden: int = 16, dropout: float = 0.0):
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(49 * channels, hidden),
        nn.BatchNorm1d(hidden),
        nn.Dropout(dropout),
        nn.Linear(hidden, num_classes),
    )
"""
NO_VIT = dict.fromkeys(("dim", "depth", "heads", "patch_size"))


def builder_sweep(folder, source=NETS, parameters=None, **sections):
    (folder / "nets.py").write_text(source)
    return small_sweep({**NO_VIT, "model": f"{folder / 'nets.py'}:build", **(parameters or {})}, **sections)
