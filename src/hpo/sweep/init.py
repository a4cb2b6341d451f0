"""`hpo init`: writes a first sweep file, for the user's images, script or Weights & Biases sweep."""

import io
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from hpo.config.document import Document
from hpo.config.settings import parse_settings
from hpo.core.errors import InputError
from hpo.datasets.readers.table_formats import is_table
from hpo.function.scripts.starter import starter_for_script
from hpo.vision.starter.images import settings_for_images, starter_for_images
from hpo.vision.starter.wandb import convert_wandb


def starter_file(
    path: Path,
    warn: Callable[[str], None],
    note: Callable[[str], None],
    seconds: float | None = None,
    overrides: Sequence[str] = (),
) -> str:
    """The YAML text of a sweep file for `path`: a script, a W&B sweep, a folder of images, or a table of them."""
    if path.suffix.lower() == ".py" and not path.is_dir():
        return _with_overrides(
            starter_for_script(path, warn), [*([f"budget.time={seconds}"] if seconds else []), *overrides]
        )
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir() and not is_table(path):
        if seconds is not None:
            raise InputError("--time fits a search to images. For a converted W&B sweep, give it to `hpo run`.")
        return _with_overrides(convert_wandb(path, warn), overrides)
    settings = settings_for_images(path, [*([f"budget.time={seconds}"] if seconds else []), *overrides])
    others = [each for each in overrides if not each.strip().startswith("data.")]
    return _with_overrides(starter_for_images(settings, warn, note), others)


def _with_overrides(text: str, overrides: Sequence[str]) -> str:
    """The sweep file with these assignments made in it, and its comments kept."""
    if not overrides:
        return text
    yaml, written = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=4, offset=2)
    document = Document(yaml.load(text), "sweep", Path.cwd())
    for assignment in overrides:
        document.override(assignment)
    if document.is_overridden(("data", "path")):
        document.data["data"].pop("dataset", None)
    named_space: dict[str, Any] = {"parameters": {}} if isinstance(document.data.get("parameters"), str) else {}
    parse_settings(replace(document, data={**document.data, **named_space}))
    yaml.dump(document.data, written)
    return written.getvalue()
