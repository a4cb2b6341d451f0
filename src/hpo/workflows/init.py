"""`hpo init`: writes a first sweep file, for the user's images or Weights & Biases sweep."""

import io
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ruamel.yaml import YAML

from hpo.command.wandb import convert_wandb
from hpo.config.document import Document
from hpo.config.settings import parse_settings
from hpo.core.errors import InputError
from hpo.datasets.readers.table_formats import is_table
from hpo.vision.starter.images import settings_for_images, starter_for_images


def starter_file(
    path: Path,
    warn: Callable[[str], None],
    note: Callable[[str], None],
    seconds: float | None = None,
    overrides: Sequence[str] = (),
) -> str:
    """The YAML text of a sweep file for `path`: a W&B sweep, a folder of images, or a table of them."""
    if path.suffix.lower() == ".py" and not path.is_dir():
        raise InputError(
            f"A Ray Tune or Optuna script needs no sweep file. Run it with: hpo run {shlex.quote(str(path))}\n"
            f"For any other, write one with `command: python {path.name} ${{args}}`, `metric` and `parameters`."
        )
    overrides = [*([f"budget.time={seconds}"] if seconds else []), *overrides]
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir() and not is_table(path):
        return _with_overrides(convert_wandb(path, warn), overrides)
    settings = settings_for_images(path, overrides)
    others = [each for each in overrides[bool(seconds) :] if not each.strip().startswith(("data.", "limits."))]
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
    parse_settings(document)
    yaml.dump(document.data, written)
    return written.getvalue()
