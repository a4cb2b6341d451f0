"""Times a device's matrix products."""

from timeit import repeat

import torch

from hpo.devices.setup import compute_dtype


def peak_flops_per_second(device: torch.device, side: int = 4096) -> float:
    """The speed of the product of two square matrices, in the precision that the device trains in."""
    matrix, products = torch.randn(side, side, device=device, dtype=compute_dtype("auto", device)), 5

    def multiply() -> float:
        return float(sum((matrix @ matrix)[0, 0] for _ in range(products)))  # Reading the sum waits for the device.

    return products * 2 * side**3 / min(repeat(multiply, number=1))
