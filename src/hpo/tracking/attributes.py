"""Carries a checkpoint's empty folders and execute bits through an artifact store, which keeps neither."""

import json
from pathlib import Path

from hpo.storage.files import is_executable, paths_in

_ATTRIBUTES = ".hpo-attributes.json"


def record_attributes(checkpoint: Path) -> None:
    """Lists the checkpoint's empty folders and executable files in a file inside it, if it has any."""
    attributes: dict[str, list[str]] = {"folders": [], "executables": []}
    for name in paths_in(checkpoint):
        path = checkpoint / name
        if path.is_dir() and not any(path.iterdir()):
            attributes["folders"].append(str(name))
        elif path.is_file() and is_executable(path):
            attributes["executables"].append(str(name))
    if any(attributes.values()):
        (checkpoint / _ATTRIBUTES).write_text(json.dumps(attributes))


def restore_attributes(checkpoint: Path) -> None:
    """Applies and removes the list that `record_attributes` left in a checkpoint that has been downloaded."""
    listing = checkpoint / _ATTRIBUTES
    if not listing.exists():
        return
    attributes = json.loads(listing.read_text())
    listing.unlink()
    for name in (*attributes["folders"], *attributes["executables"]):
        if not (checkpoint / name).resolve().is_relative_to(checkpoint.resolve()):
            raise ValueError(f"its {_ATTRIBUTES} names a path outside the checkpoint")
    for name in attributes["folders"]:
        (checkpoint / name).mkdir(parents=True, exist_ok=True)
    for name in attributes["executables"]:
        (checkpoint / name).chmod(0o755)
