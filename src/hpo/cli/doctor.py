"""What `doctor` prints."""

import os
import platform
from importlib.metadata import version

import psutil
import torch

from hpo.core.errors import DeviceError
from hpo.devices.nvidia import find_cards
from hpo.display.output import echo
from hpo.display.tables import console, table
from hpo.host.cores import usable_cores
from hpo.vision.doctor import diagnose, find_devices


def print_diagnosis() -> None:
    """Raises a DeviceError, after all that could be measured, if training fails on any device."""
    echo(*(f"{name:8}{value}" for name, value in _facts()), "")
    words = ("device", "model", "precision", "steps")
    rows = table(*words, "loss", "difference", "images/s", text=words)
    faults = []
    with console().status("Training on each device"):
        for found in diagnose(find_devices()):
            faults += [found.fault] if found.fault else []
            for each in found.measurements:
                numbers = f"{each.loss:.4f}", f"{each.difference:.2%}", f"{each.images_per_second:,.0f}"
                steps = "captured" if each.cuda_graphs else "eager"
                rows.add_row(found.device, each.model, each.precision, steps, *numbers)
    console().print(rows)
    if faults:
        raise DeviceError("\n".join(faults))
    echo("", "Training works on every device.")


def _facts() -> list[tuple[str, str]]:
    system = f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    facts = [
        ("hpo", f"{version('vision-hpo')}, {system}"),
        ("torch", f"{torch.__version__}, built for {_torch_build()}"),
        ("CPU", f"{usable_cores()} of {os.cpu_count()} cores usable, {memory}"),
    ]
    if torch.backends.mps.is_available():
        return [*facts, ("GPU", "Apple's, which a sweep uses with `resources: {gpus_per_trial: 1}`")]
    if isinstance(cards := find_cards(), str):
        return [*facts, ("Driver", f"none from NVIDIA ({cards})")]
    facts.append(("Driver", f"NVIDIA {cards[0].driver}"))
    facts += [("GPU", f"{card.name}, {card.memory}, compute capability {card.capability}") for card in cards]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        facts.append(("", f"CUDA_VISIBLE_DEVICES={visible} decides which of them are used"))
    return facts


def _torch_build() -> str:
    if torch.version.cuda or torch.version.hip:
        toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        return " ".join([toolkit, *torch.cuda.get_arch_list()])
    return "MPS" if torch.backends.mps.is_built() else "the CPU only"
