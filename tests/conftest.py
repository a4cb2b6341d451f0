import json
import logging
import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hpo.function.source import Inspection
from hpo.tracking.client import QUIET
from hpo.vision.shots import before_split
from hpo.vision.shots.before_split import find_shots
from hpo.vision.starter import hardware
from hpo.vision.starter.hardware import _time_here

# Before any test imports MLflow or torch, whose threads would spin against those of the other test process.
os.environ.update(QUIET, OMP_NUM_THREADS="1")
os.environ.setdefault("MALLOC_TOP_PAD_", str(2**26))  # So that glibc asks the kernel for memory less often.
_STARTUP = str(Path(__file__).parent / "support/startup")
if _STARTUP not in os.getenv("PYTHONPATH", ""):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), _STARTUP]))


@pytest.fixture(scope="session", autouse=True)
def _own_surroundings(tmp_path_factory):
    """Keeps the tests out of the user's cache, sweeps and tracking server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HPO_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HPO_OUTPUT", str(tmp_path_factory.mktemp("output")))
        # Few users have the last, and with it a missing flush would go unseen.
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "PYTHONUNBUFFERED"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_other_shots():
    """Spares most tests DINOv2's weights. Their pictures have no other shots, which is what the search would find."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(before_split, "find_shots", lambda decoded, *_, **__: np.arange(len(decoded.keys.pixels)))
        yield


@pytest.fixture(scope="session", autouse=True)
def _usual_speed():
    """Spares most tests the seconds that timing a backbone takes, and gives them the same plan on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "_time_here", lambda cpus, gpus: [1.2e11, 1.2e11])
        yield


@pytest.fixture
def real_timing(monkeypatch):
    monkeypatch.setattr(hardware, "_time_here", _time_here)


@pytest.fixture
def shot_search(monkeypatch):
    """The real search for other shots, for a test whose pictures have some."""
    monkeypatch.setattr(before_split, "find_shots", find_shots)


@pytest.fixture(autouse=True)
def _no_witness():
    """A witness that one test built would go on writing into its folder during the next."""
    yield
    logging.getLogger("hpo.training.training_job").handlers.clear()


def pytest_collection_modifyitems(items):
    """The tests that start Ray or MLflow take minutes. They go first, so that none is left to run alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("end_to_end", "engine", "tracking", "script"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def trusted_import(monkeypatch):
    """Skips the trial import of a function, which starts a process. tests/function/test_source.py covers it."""
    monkeypatch.setattr("hpo.function.source.FunctionSource.check", lambda self: Inspection())


@pytest.fixture
def noted(tmp_path, monkeypatch):
    """Reads what the scripts in tests/support/objectives.py have noted."""
    monkeypatch.setenv("JOURNAL", str(journal := tmp_path / "journal.jsonl"))
    return lambda: list(map(json.loads, journal.read_text().splitlines()))


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in `time.sleep`, which returns at once. So a test of a time budget is exact on any machine."""
    clock = SimpleNamespace(seconds=0.0)

    def read(origin):
        clock.seconds += 1e-6
        return origin + clock.seconds

    def sleep(seconds):
        clock.seconds += seconds

    for name in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, partial(read, getattr(time, name)()))
    monkeypatch.setattr(time, "sleep", sleep)
    return clock


@pytest.fixture
def no_hub(tmp_path, monkeypatch):
    """No network, and an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no hub"))
