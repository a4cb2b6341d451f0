"""What the workers of a command's sweep get of its sweep file and its environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpo.config.settings import MetricSetting


@dataclass(frozen=True)
class WorkerSettings:
    name: str
    """The command as messages show it."""
    command: Sequence[str]
    folder: Path
    """The sweep file's, from which the command's paths start."""
    sources: Mapping[str, bytes]
    """The program's Python files, by their paths from there."""
    nested: Mapping[str, tuple[str, ...]]
    variables: Mapping[str, str]
    """The driver's values for each `${envvar:NAME}`."""
    metrics: Sequence[MetricSetting]


def search_path() -> str:
    """The user's PATH and then hpo's own environment, which has a `python` even if it is not activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
