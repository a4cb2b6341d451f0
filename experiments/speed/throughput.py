"""Training images per second: hpo against timm or torchvision with a DataLoader.

python -m experiments.speed.throughput [--device cuda] [--only vit] [--compile hpo|both] [--sweep-minutes 10]

On a GPU, hpo runs with `cuda_graphs` and is also compared with its own eager steps. A sweep then shows how much of
the time the GPU is busy. Only that needs Ray, Optuna and MLflow, and `--sweep-minutes 0` leaves it out.

Each side runs in a process of its own, which gives its peak memory. The peer is the fastest of its precisions and
memory layouts.
"""

import argparse
import os
import resource
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from statistics import geometric_mean, median
from timeit import timeit

import numpy as np
import torch

from experiments.speed.peak import peak_flops_per_second
from hpo.config.datasets import SAMPLE
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.image_set import ImageSet
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.devices.setup import has_bf16, set_up_device
from hpo.models.architectures import declarations_of
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.sizes import size_of
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compiler
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.training.learner import create_learner, train_epoch
from hpo.training.model import Model

BATCH_SIZE, PASSES = 128, 9
VIT = {"model": "vit", "depth": 4, "heads": 4, "mlp_ratio": 2}
VIT_YAML = VIT | {"patch_size": 7, "dim": 64, "depth": 3, "mlp_ratio": 1.5, "dropout": 0.03, "conv_stem": True}
VIT_YAML |= {"optimizer": "muon", "augmentation": "none"}
"""The first trial of search_spaces/vit.yaml. Its peer does less: it has no stem, and uses AdamW."""
# Each has its settings, its image size, and the batches in one timed pass.
CASES = {
    "cpu": {
        "vit, patch 7, dim 64": (VIT | {"patch_size": 7, "dim": 64}, 28, 20),
        "vit, patch 7, dim 64, dropout 0.1": (VIT | {"patch_size": 7, "dim": 64, "dropout": 0.1}, 28, 20),
        "vit, patch 4, dim 128": (VIT | {"patch_size": 4, "dim": 128}, 28, 4),
        "vit, patch 4, dim 128, dropout 0.1": (VIT | {"patch_size": 4, "dim": 128, "dropout": 0.1}, 28, 4),
        "resnet18": ({"model": "resnet18"}, 32, 1),
        "vgg11": ({"model": "vgg11"}, 32, 2),
    },
    "cuda": {
        "vit.yaml": (VIT_YAML, 28, 390),
        "vit, patch 4, dim 192": (VIT | {"patch_size": 4, "dim": 192, "depth": 6, "heads": 3}, 32, 390),
        "resnet18": ({"model": "resnet18"}, 32, 390),
    },
}


def ingredients(device: str, case: str) -> tuple[ModelCard, ImageSet]:
    settings, side, batches = CASES[device][case]
    images = load(Source(dataset=SAMPLE, image_size=side, channels=1 if side == 28 else 3))
    images = replace(images, splits={"train": np.resize(images.splits["train"], batches * BATCH_SIZE)})
    optimizer = OPTIMIZERS[settings.get("optimizer", "adamw")]
    config = defaults_of({**TRAINING, **optimizer, **declarations_of(settings["model"])})
    config |= {"batch_size": BATCH_SIZE, "augmentation": "crop_flip", "epochs": 1 + PASSES} | settings
    return ModelCard(config, images.classes, side, images.channels, images.mean, images.std), images


def our_pass(card: ModelCard, images: ImageSet, device: torch.device, side: str) -> Callable[[], float]:
    model = Model(card, ModelAssets(), BatchLoader(images, set_up_device(1, device.type == "cuda")), seed=0)
    compiler = partial(Compiler().compile, warn=sys.exit) if "compiled" in side else None
    cuda_graphs = device.type == "cuda" and "eager" not in side
    return partial(train_epoch, create_learner(model, compiler=compiler, cuda_graphs=cuda_graphs, warn=sys.exit))


def peer_pass(card: ModelCard, images: ImageSet, device: torch.device, side: str) -> Callable[[], float]:
    from experiments.speed import peers

    rows, on_gpu = images.splits["train"], device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    crop_flip = card.config["augmentation"] == "crop_flip"
    loader = torch.utils.data.DataLoader(
        peers.Images(images.pixels[rows], images.labels[rows], images.mean, images.std, crop_flip=crop_flip),
        BATCH_SIZE,
        shuffle=True,
        num_workers=min(12, os.cpu_count() - 1) if on_gpu else 0,  # On a CPU both sides have one core.
        persistent_workers=on_gpu,
        pin_memory=on_gpu,
    )
    layout = torch.channels_last if "channels last" in side else torch.preserve_format
    shape = {"image_size": card.image_size, "channels": card.channels, "classes": len(card.classes)}
    model = peers.model_for(card.config, **shape, fused="plain attention" not in side)
    optimizer = torch.optim.AdamW(model.to(device, memory_format=layout).parameters(), fused=True)
    if "compiled" in side:
        model.compile(mode="reduce-overhead" if on_gpu else None)
    return lambda: peers.train_epoch(model, loader, optimizer, bf16="bf16" in side, layout=layout)


def serve(pipe: Connection, device: torch.device, case: str, side: str) -> None:
    """Answers each request with one pass's images per second, and the peak megabytes so far."""
    torch.set_num_threads(1)
    card, images = ingredients(device.type, case)
    work = (our_pass if side.startswith("hpo") else peer_pass)(card, images, device, side)
    while pipe.recv():
        speed = len(images.splits["train"]) / timeit(work, number=1)  # Its float makes a GPU finish.
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        pipe.send((speed, (torch.cuda.max_memory_reserved() if device.type == "cuda" else on_host) / 1e6))


class Side:
    def __init__(self, name: str, device: torch.device, case: str) -> None:
        self.name, self.speeds = name, []
        self._pipe, far_end = Pipe()
        get_context("spawn").Process(target=serve, args=(far_end, device, case, name)).start()
        far_end.close()
        self.run_pass()  # To warm up.
        self.speeds.clear()

    @property
    def speed(self) -> float:
        return median(self.speeds)

    def run_pass(self) -> None:
        self._pipe.send(True)
        speed, self.megabytes = self._pipe.recv()
        self.speeds.append(speed)

    def stop(self) -> None:
        self._pipe.send(None)


def compare(device: torch.device, case: str, peak: float, compiled: str | None) -> float:
    precisions = ["bf16"] if has_bf16(device) else []  # Emulated, it cannot win, and one pass may take minutes.
    if device.type == "cpu" or not precisions:
        precisions.append("fp32")
    names = list(precisions)
    names.append(f"{precisions[0]} {'plain attention' if case.startswith('vit') else 'channels last'}")
    if compiled == "both":
        names += [f"{name} compiled" for name in (precisions[0], names[-1])]
    own = [Side("hpo compiled" if compiled else "hpo", device, case)]
    own += [Side("hpo eager", device, case)] if device.type == "cuda" else []
    peers = racing = [Side(name, device, case) for name in names]
    for _ in range(PASSES):  # In turns, so that the machine's moods touch all sides alike.
        for side in own + racing:
            side.run_pass()
        peer = max(racing, key=lambda side: side.speed)
        racing = [side for side in racing if side.speed > 0.6 * peer.speed]
    for side in own + peers:
        side.stop()
    ours = own[0]
    eager = "".join(f" {side.speed:,.0f} | {ours.speed / side.speed:.2f}x |" for side in own[1:])
    share = 3 * size_of(ingredients(device.type, case)[0]).flops * ours.speed / peak
    print(
        f"| {case} | {ours.speed:,.0f} | {peer.speed:,.0f} ({peer.name}) | {ours.speed / peer.speed:.2f}x "
        f"| {share:.0%} | {ours.megabytes:,.0f} / {peer.megabytes:,.0f} |{eager}",
        flush=True,
    )
    return ours.speed / peer.speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--compile", choices=["hpo", "both"], help="the sides that may use torch.compile")
    parser.add_argument("--sweep-minutes", type=float, default=10, help="of the sweep that follows on a GPU")
    options = parser.parse_args()
    device = torch.device(options.device)
    torch.set_num_threads(1)
    peak = peak_flops_per_second(device, 8192 if device.type == "cuda" else 1536)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "one CPU core"
    print(f"{hardware}, torch {torch.__version__}: matrix products peak at {peak / 1e9:,.0f} GFLOP/s\n")
    eager = ["Eager steps, images/s", "Ratio"] if device.type == "cuda" else []
    columns = ["Case", "hpo, images/s", "Peer, images/s", "Ratio", "Of peak", "MB, hpo / peer", *eager]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    ratios = {case: compare(device, case, peak, options.compile) for case in CASES[device.type] if options.only in case}
    if vits := [ratio for case, ratio in ratios.items() if case.startswith("vit")]:
        print(f"\nViT, geometric mean: {geometric_mean(vits):.2f}x")
    if device.type == "cuda" and options.sweep_minutes:
        from experiments.speed.gpu_share import print_busy_share

        print_busy_share(options.sweep_minutes)


if __name__ == "__main__":
    main()
