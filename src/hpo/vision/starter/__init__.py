"""`hpo init`: writes a first sweep file, from the user's images or from a Weights & Biases sweep."""

from collections.abc import Callable
from pathlib import Path

from hpo.core.errors import InputError
from hpo.vision.starter.images import DEFAULT_SECONDS, starter_for_images
from hpo.vision.starter.wandb import convert_wandb

__all__ = ["starter_file"]


def starter_file(
    path: Path, warn: Callable[[str], None], note: Callable[[str], None], seconds: float | None = None
) -> str:
    """The YAML text of a sweep file for `path`: a W&B sweep if it is YAML or JSON, else an image folder or CSV."""
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir():
        if seconds is not None:
            raise InputError("--time fits a search to images. For a converted W&B sweep, give it to `hpo run`.")
        return convert_wandb(path, warn)
    return starter_for_images(path, seconds or DEFAULT_SECONDS, warn, note)
