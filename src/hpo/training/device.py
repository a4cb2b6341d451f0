"""Sets a process up for its share of a machine."""

import torch


def claim_device(cpus: float, gpus: float) -> torch.device:
    """The GPU is whichever one CUDA_VISIBLE_DEVICES shows. A share of it caps this process's memory."""
    torch.set_num_threads(max(1, int(cpus)))
    if not (gpus and torch.cuda.is_available()):
        return torch.device("cpu")
    if gpus < 1:
        torch.cuda.set_per_process_memory_fraction(gpus)
    return torch.device("cuda", 0)
