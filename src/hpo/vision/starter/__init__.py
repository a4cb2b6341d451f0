"""`hpo init`: a first sweep file, from the user's images or from a Weights & Biases sweep."""

from collections.abc import Callable
from pathlib import Path

from hpo.vision.data.source import ProgressCallback
from hpo.vision.starter.images import starter_for_images
from hpo.vision.starter.wandb import convert_wandb

__all__ = ["starter_file"]


def starter_file(path: Path, track: ProgressCallback, warn: Callable[[str], None]) -> str:
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir():
        return convert_wandb(path, warn)
    return starter_for_images(path, track, warn)
