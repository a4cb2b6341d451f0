"""hpo finds the best image classifier that a compute budget allows, and tunes any Ray Tune or Optuna script."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpo import models
    from hpo.api.models import audit, compare, evaluate, export
    from hpo.api.sweeps import add, refit, run, stop
    from hpo.core.errors import HpoError
    from hpo.results.sweep import open_sweep
    from hpo.vision.finding import load_model

__all__ = [
    "HpoError",
    "add",
    "audit",
    "compare",
    "evaluate",
    "export",
    "load_model",
    "models",
    "open_sweep",
    "refit",
    "run",
    "stop",
]

# Each name loads on first use, so that `import hpo` costs neither torch nor Ray.
_MODULES = {
    "HpoError": "hpo.core.errors",
    "load_model": "hpo.vision.finding",
    "open_sweep": "hpo.results.sweep",
    **dict.fromkeys(("run", "refit", "stop", "add"), "hpo.api.sweeps"),
    **dict.fromkeys(("audit", "compare", "evaluate", "export"), "hpo.api.models"),
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("hpo.models")
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'hpo' has no attribute {name!r}")
