"""`hpo init`: writes a first sweep file, from the user's images or from a Weights & Biases sweep."""

from collections.abc import Callable
from pathlib import Path

from hpo.vision.data.source import ProgressCallback
from hpo.vision.starter.images import starter_for_images
from hpo.vision.starter.wandb import convert_wandb

__all__ = ["starter_file"]


def starter_file(path: Path, progress: ProgressCallback, warn: Callable[[str], None]) -> str:
    """The YAML text of a sweep file for `path`: a W&B sweep if it is YAML or JSON, else an image folder or CSV."""
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir():
        return convert_wandb(path, warn)
    return starter_for_images(path, progress, warn)
