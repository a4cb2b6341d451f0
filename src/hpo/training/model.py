"""A trial's network on its device, and which of its tensors a checkpoint has to hold."""

from collections.abc import Callable, Mapping
from functools import cached_property

from torch import Tensor

from hpo.devices.setup import compute_dtype
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.losses import balanced_weights
from hpo.models.network import Normalise, build_network, pretrained_weights
from hpo.models.weights import deserialise
from hpo.training.batch_loader import BatchLoader
from hpo.training.out_of_memory import BatchLimit
from hpo.training.random_state import seed_everything

_GPU_BATCH_IMAGES, _GPU_BATCH_PIXELS = 1024, 2**24
"""The most that a GPU is given at once when no gradient is needed. At 224 px, that is 334 images."""


class Model:
    """What every way of learning, and the test, work on: the network, its images and its precision."""

    def __init__(self, card: ModelCard, assets: ModelAssets, loader: BatchLoader, seed: int) -> None:
        self.card, self.config, self.loader, self.seed = card, card.config, loader, seed
        self.device = device = loader.device
        self.dtype = compute_dtype(self.config["precision"], device)
        self.pretrained = pretrained_weights(card, assets)
        seed_everything(seed)
        if published := self._published_on_device():
            with device:
                network = build_network(card, assets, {name: tensor.clone() for name, tensor in published.items()})
        else:
            network = build_network(card, assets)
        self.network, self.normalise = network.to(device), Normalise(card).to(device)
        is_balanced = self.config["class_weights"] == "balanced"
        self.class_weights = balanced_weights(loader.images).to(device) if is_balanced else None
        self.micro_batch = self.inference_batch = BatchLimit(self.config["batch_size"])
        if device.type != "cpu":
            images = min(_GPU_BATCH_IMAGES, _GPU_BATCH_PIXELS // card.image_size**2)
            self.inference_batch = BatchLimit(max(images, self.config["batch_size"]))
        self.heartbeat: Callable[[], None] = lambda: None
        """Called during work that may take long."""

    def weights(self) -> dict[str, Tensor]:
        """The tensors of a weights file."""
        return self.changed_tensors() if self.card.base_weights else self.network.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(weights, strict=self.pretrained is None)

    def changed_tensors(self) -> dict[str, Tensor]:
        """The network's state, without the tensors that still have their pretrained values."""
        frozen, buffers = self._as_published
        state = self.network.state_dict()
        unchanged = frozen | {name for name, published in buffers.items() if state[name].equal(published)}
        return {name: tensor for name, tensor in state.items() if name not in unchanged}

    @cached_property
    def _as_published(self) -> tuple[set[str], dict[str, Tensor]]:
        """The names of the frozen weights that are as published, and the published buffers, which may yet change."""
        published = (self._published_on_device() or deserialise(self.pretrained.content)) if self.pretrained else {}
        # By address, since a hub model's state dict has other names than its parameters.
        weights = {weight.data_ptr(): weight for weight in self.network.parameters()}
        frozen, buffers = set(), {}
        for name, tensor in self.network.state_dict().items():
            weight = weights.get(tensor.data_ptr())
            is_trained = weight is not None and weight.requires_grad
            if name in published and not is_trained and tensor.equal(published[name].to(self.device)):
                if weight is None:
                    buffers[name] = tensor.clone()
                else:
                    frozen.add(name)
        return frozen, buffers

    def _published_on_device(self) -> dict[str, Tensor] | None:
        """The pretrained weights, if there are any and a GPU has room to keep them for later jobs."""
        if self.pretrained is None:
            return None
        content = self.pretrained.content
        return self.loader.cache.get(
            self.pretrained.sha256,
            len(content) if isinstance(content, bytes) else content.stat().st_size,
            lambda: {name: tensor.to(self.device) for name, tensor in deserialise(content).items()},
        )
