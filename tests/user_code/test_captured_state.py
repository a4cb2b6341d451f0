import sys
from functools import partial
from types import ModuleType

import pytest

from hpo.user_code.captured_state import CapturedState

SCRIPT = """
import numpy as np, torch

DATA, log = np.zeros((100, 100)), []
net = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)


class Counter:
    calls = 0

    def count(self):
        Counter.calls += 1


def train():
    optimizer.zero_grad()
    net(torch.ones(1)).square().sum().backward()
    optimizer.step()


STEPS = {"train": train}


def make():
    total = 0

    def objective(bound):
        nonlocal total
        global latest
        total = latest = total + 1 + DATA.sum()
        bound.append(total)
        log.append(Counter().count())
        STEPS["train"]()
        return total, Counter.calls, len(log), len(bound), net.bias.item()

    return objective
"""


@pytest.fixture
def start(monkeypatch):
    """Runs the script anew, and returns its objective with that one's state."""

    def started():
        import torch

        torch.manual_seed(0)
        monkeypatch.setitem(sys.modules, "own_script", module := ModuleType("own_script"))
        exec(SCRIPT, vars(module))
        objective = partial(module.make(), [])
        return objective, CapturedState({"the objective": objective}, {"own_script"})

    return started


def test_it_finds_what_a_function_changes_however_that_is_reached(start):
    objective, state = start()
    assert not state.update(thorough=True)
    objective()
    assert state.update(thorough=True)
    assert state.changed == {"total", "latest", "argument 1", "log", "Counter.calls", "net", "optimizer"}


def test_a_restored_function_goes_on_as_the_original_does_and_its_optimizer_still_trains_its_network(start):
    objective, state = start()
    objective()
    state.update(thorough=True)
    saved, expected = state.save(), [objective(), objective()]
    objective, state = start()
    assert state.restore(saved) == []
    assert [objective(), objective()] == expected
