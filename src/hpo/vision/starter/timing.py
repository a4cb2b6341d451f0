"""Times DINOv2-small on a worker's device. The weights are random, so nothing is downloaded for it.

Run as a module with a number of cores and of GPUs, it prints the speeds as JSON, or else the device's fault.
"""

import json
import sys
from timeit import repeat

import torch

from hpo.core.errors import DeviceError
from hpo.devices.check import trial_device
from hpo.devices.setup import autocast, compute_dtype
from hpo.models.backbones.catalogue import CATALOGUE, DINOV2_SMALL
from hpo.models.backbones.dinov2 import DinoV2

_ARCHITECTURE = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "patch_size": 14}


def time_backbone(cpus: float, gpus: float) -> list[float]:
    """The FLOPs per second in the precision of training, and in the test's fp32. It may raise a DeviceError."""
    device, threads = trial_device(gpus), torch.get_num_threads()
    batch_size, image_size = (16, 112) if device.type == "cpu" else (128, 224)
    with torch.random.fork_rng(devices=[]):
        network = DinoV2(_ARCHITECTURE | {"image_size": image_size}, 0, features="pooled").to(device).eval()
        images = torch.rand(batch_size, 3, image_size, image_size).to(device)

    @torch.no_grad()
    def flops_per_second(dtype: torch.dtype) -> float:
        with autocast(device, dtype):
            seconds = repeat(lambda: network(images).cpu(), number=1, repeat=4)  # The copy waits for a GPU.
        return batch_size * CATALOGUE[DINOV2_SMALL].flops(image_size) / sorted(seconds)[1]

    # Once glibc has freed so large a block, it reuses memory as in a worker. Page faults would take a third longer.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    precisions = compute_dtype("auto", device), torch.float32
    torch.set_num_threads(max(1, int(cpus)))
    try:
        speeds = {dtype: flops_per_second(dtype) for dtype in set(precisions)}
    finally:
        torch.set_num_threads(threads)
    return [speeds[dtype] for dtype in precisions]


if __name__ == "__main__":
    try:
        print(json.dumps(time_backbone(*map(float, sys.argv[1:]))))
    except DeviceError as error:
        sys.exit(str(error))
