"""The features by which the images of a whole set are searched for other shots.

They are the mean patch after DINOv2-small's first four blocks, at 56 px. On photos, those do as well as a probe's
features, at a third of the cost of the smallest probe. They are also the same whatever the sweep's time and models.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors import safe_open
from torch import Tensor

from hpo.datasets.arrays import Pixels
from hpo.inference.resizing import resized
from hpo.models.backbones.catalogue import IMAGENET_MEAN, IMAGENET_STD
from hpo.models.backbones.dinov2 import DinoV2, published_name
from hpo.models.backbones.hub import CONFIG

_SIZE, _BLOCKS = 56, 4


class EarlyFeatures:
    """Maps uint8 (batch, height, width, channel) to features. It runs on the CPU, and leaves any GPU to the trials."""

    def __init__(self, weights: Path) -> None:
        architecture = json.loads(weights.with_name(CONFIG).read_bytes())
        with torch.random.fork_rng(devices=[]):  # This may be the user's own process.
            # One block more, since the last one computes no patches.
            self._network = DinoV2(architecture | {"num_hidden_layers": _BLOCKS + 1}, drop_path=0).eval()
        with safe_open(weights, "pt") as file:
            names = self._network.state_dict()
            self._network.load_state_dict({name: file.get_tensor(published_name(name)) for name in names})
        self._network.requires_grad_(False)

    def __call__(self, pixels: Pixels) -> Tensor:
        images = resized(torch.from_numpy(pixels), _SIZE) / 255
        images = (images - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)  # Grey becomes colour.
        tokens = self._network.embeddings(rearrange(images, "b h w c -> b c h w"))
        for block in self._network.blocks[:_BLOCKS]:
            tokens = block(tokens)
        return F.layer_norm(tokens[:, 1:], tokens.shape[2:]).mean(dim=1)
