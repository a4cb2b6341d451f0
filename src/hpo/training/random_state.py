"""Seeds, saves and restores every global random number generator. Users' models may draw from any of them."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def get_random_state(device: torch.device) -> dict[str, Tensor]:
    """The generators' states as tensors, which a checkpoint can hold without a pickle."""
    _, python_words, python_gaussian = random.getstate()
    numpy_state: Any = np.random.get_state()
    _, numpy_words, *numpy_rest = numpy_state
    state = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor(python_words),
        "python_gaussian": torch.tensor([] if python_gaussian is None else [python_gaussian], dtype=torch.float64),
        "numpy": torch.tensor([*numpy_words.tolist(), *numpy_rest], dtype=torch.float64),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["torch"].clone())
    random.setstate((3, tuple(state["python"].tolist()), next(iter(state["python_gaussian"].tolist()), None)))
    *words, position, has_gaussian, gaussian = state["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), int(position), int(has_gaussian), gaussian))
    if device.type in state:  # The trial may have been on another kind of device until now.
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
