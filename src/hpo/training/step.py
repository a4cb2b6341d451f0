"""One training step, as a function of tensors on the device: augment, forward, backward, update, average.

It reads no value on the host, and whatever differs from one step to the next is among its arguments. So a CUDA graph
of one call can stand for all later calls with the same shapes.
"""

import torch
from torch import Tensor, nn

from hpo.core.trial import AUTO
from hpo.devices.setup import autocast
from hpo.models.losses import image_losses
from hpo.training.augment import draw_mix, mix
from hpo.training.averaging import WeightAverage
from hpo.training.inputs import Inputs
from hpo.training.model import Model
from hpo.training.optimizer import Optimizer, lr_factor
from hpo.training.out_of_memory import chunks


class LossScaler:
    """Scales an fp16 loss with the kernels and the defaults of torch's GradScaler.

    That class keeps a part of its state in Python, which a capture that fails halfway would leave inconsistent.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self.steps_without_overflow = torch.zeros((), dtype=torch.int32, device=device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Divides the gradients by the scale, and then adapts that. Returns 1 if any has overflowed, and else 0."""
        found_inf = torch.zeros_like(self.scale)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, self.scale.reciprocal())
        torch._amp_update_scale_(self.scale, self.steps_without_overflow, found_inf, 2.0, 0.5, 2000)
        return found_inf


class Step:
    def __init__(self, model: Model, inputs: Inputs) -> None:
        self._model, self._inputs, config = model, inputs, model.config
        self._weights = [weight for weight in model.network.parameters() if weight.requires_grad]
        self.optimizer = Optimizer(model.network, config)
        self.scaler = LossScaler(model.device) if model.dtype == torch.float16 else None
        averages = config["epochs"] == AUTO if config["weight_averaging"] is None else config["weight_averaging"]
        self.average = WeightAverage(model.network) if averages else None
        self.is_updating = False
        """True after a call that failed once it had begun to change the weights. It must not be repeated."""

    def scalars(self, step: int, steps_per_epoch: int, cooldown: float = 1.0) -> Tensor:
        """The numbers of step `step`, counted from 0, which are worked out on the host."""
        config = self._model.config
        scalars = [cooldown * lr_factor(config, step, steps_per_epoch), WeightAverage.decay(step)]
        if config["mixup"] or config["cutmix"]:
            scalars += draw_mix(self._model.card.image_size, mixup=config["mixup"], cutmix=config["cutmix"])
        return torch.tensor(scalars, dtype=torch.float32)

    def __call__(self, scalars: Tensor, labels: Tensor, *taken: Tensor) -> Tensor:
        """Trains on one batch of what the inputs' `take` gives, in micro-batches, and returns its mean loss."""
        self.is_updating = False
        self.optimizer.zero_grad()
        factor, decay, *mixing = scalars.unbind()
        losses = []
        for micro_batch in zip(*(chunks(each, self._model.micro_batch.size) for each in (labels, *taken)), strict=True):
            loss = self._losses(mixing, *micro_batch).sum() / len(labels)
            (loss * self.scaler.scale if self.scaler else loss).backward()
            losses.append(loss.detach())
        mean_loss = torch.stack(losses).sum()

        self.is_updating = True
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        found_inf = self.scaler.unscale(gradients) if self.scaler else None
        if self._model.config["grad_clip"]:
            nn.utils.clip_grad_norm_(self._weights, self._model.config["grad_clip"])
        self.optimizer.step(factor, found_inf)
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(decay)
        self.is_updating = False
        return mean_loss

    def state(self) -> dict[str, Tensor]:
        """The tensors that a step changes besides the network's, not copied, under their names in a checkpoint."""
        state = {f"optimizer/{name}": tensor for name, tensor in self.optimizer.state_dict().items()}
        if self.average:
            state |= {f"average/{name}": tensor for name, tensor in self.average.weights.items()}
        if self.scaler:
            state |= {"scaler/scale": self.scaler.scale, "scaler/_growth_tracker": self.scaler.steps_without_overflow}
        return state

    def _losses(self, mixing: list[Tensor], labels: Tensor, *taken: Tensor) -> Tensor:
        model, images = self._model, self._inputs.prepare(*taken)
        if mixing:
            images, own_weight = mix(images, *mixing)
        with autocast(model.device, model.dtype):
            logits = self._inputs.forward(images).float()
        expected = len(labels), len(model.card.classes)
        if logits.shape != expected:
            raise ValueError(f"The model's output has shape {tuple(logits.shape)}, not {expected}.")
        options = model.config["label_smoothing"], model.class_weights
        losses = image_losses(logits, labels, *options)
        return image_losses(logits, labels.roll(1, 0), *options).lerp(losses, own_weight) if mixing else losses
