"""NVIDIA's cards as their driver sees them, and the build of torch that suits them. It does without torch."""

import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version


@dataclass(frozen=True)
class Card:
    name: str
    capability: float
    """Its CUDA compute capability, such as 8.6."""
    driver: str
    memory: str


@dataclass(frozen=True)
class _Build:
    cuda: str
    oldest_driver: int
    lowest_capability: float
    highest_capability: float
    last_release: str | None = None
    """The last release of torch that was built so, if there are later ones."""

    def has_kernels_for(self, card: Card) -> bool:
        return self.lowest_capability <= card.capability <= self.highest_capability


_BUILDS = (_Build("13.0", 580, 7.5, 12.9), _Build("12.6", 525, 5.0, 9.0, last_release="2.14"))
"""The published builds of torch that are recommended, the preferred one first."""


def find_cards() -> list[Card] | str:
    """All of the machine's cards, or else the reason why the driver names none."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version,memory.total", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return "nvidia-smi is missing, or does not answer"
    try:
        rows = (line.rsplit(", ", 3) for line in answer.stdout.strip().splitlines())
        cards = [Card(name, float(capability), driver, memory) for name, capability, driver, memory in rows]
    except ValueError:
        cards = []
    said = (answer.stdout + answer.stderr).strip().partition("\n")[0].rstrip(".")
    return cards or f"nvidia-smi says: {said or 'nothing'}"


def remedy(built_for_cuda: str | None) -> str:
    """What to do when torch cannot train on this machine's cards. `built_for_cuda` is `torch.version.cuda`."""
    if isinstance(cards := find_cards(), str):
        return f"No NVIDIA driver works here ({cards}). Install one, or start the container with `--gpus all`."
    driver = cards[0].driver
    found = ", ".join(dict.fromkeys(f"{card.name} (compute capability {card.capability})" for card in cards))
    with_kernels = [build for build in _BUILDS if all(map(build.has_kernels_for, cards))]
    usable = [build for build in with_kernels if int(driver.partition(".")[0]) >= build.oldest_driver]
    if not with_kernels:
        return f"No build of torch that hpo knows has kernels for {found}. See pytorch.org for other builds."
    if not usable:
        return (
            f"The driver is {driver}, and torch needs {with_kernels[-1].oldest_driver} or later for {found}. Update it."
        )
    if built_for_cuda in [build.cuda for build in usable]:
        return f"This build of torch suits the driver and {found}. See if `nvidia-smi` shows the GPU as full or faulty."
    return (
        f"With driver {driver} and {found}, install torch for CUDA {usable[0].cuda}:\n  {_install_command(usable[0])}"
    )


def _minor_release(release: str) -> list[int]:
    return [int(number) for number in release.split(".")[:2]]


def _install_command(build: _Build) -> str:
    tag = f"cu{build.cuda.replace('.', '')}"
    packages = [f"{name}=={version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision")]
    if build.last_release and _minor_release(version("torch")) > _minor_release(build.last_release):
        packages = [f"torch=={build.last_release}.*", "torchvision"]
    command = shlex.join(["uv", "pip", "install", "--python", sys.executable, "--torch-backend", tag, *packages])
    return command if shutil.which("uv") else f"pip install uv && {command}"
