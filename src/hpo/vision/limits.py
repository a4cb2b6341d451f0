"""Measures each of a sweep's architectures once, as the ONNX file that `export` would write, against `limits`."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hpo.config.settings import Limits
from hpo.config.space import identity
from hpo.core.errors import HpoError, InputError
from hpo.core.hyperparameter import Config
from hpo.core.trial import Trial
from hpo.datasets.split_record import SplitRecord
from hpo.inference.footprint import Footprint
from hpo.models.architectures import leaves_the_network_as_it_is
from hpo.models.card import ModelAssets, ModelCard
from hpo.results.sweep import Sweep
from hpo.storage.folder import SPLIT, sweep_folders
from hpo.storage.ledger import Ledger
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING

_OF_TRAINING = {*TRAINING, *(name for own in OPTIMIZERS.values() for name in own), "pretrained", "weights"} | {
    "head",
    "refit_head",
}
_measured: dict[str, Footprint] = {}
"""By limits and architecture. The starter and every plan of a run thus judge an architecture by the same numbers."""


def architecture_of(card: ModelCard) -> str:
    """A key that two cards share if their networks differ only in their weights."""
    config = card.config
    own = {name: config[name] for name in config if name not in _OF_TRAINING and not leaves_the_network_as_it_is(name)}
    shape = config["model"], card.image_size, card.channels, len(card.classes), card.kernel_centres, card.code_digest
    return identity({"parameters": own, "shape": shape})


def footprint_of(trial: Trial) -> Footprint | None:
    found = trial.measurements
    return Footprint(found["size_mb"], found["latency_ms"], bool(found["int8"])) if "size_mb" in found else None


class Footprints:
    """The footprints of some networks. Each is that of the fp32 file or, if only int8 may meet the limits, of that."""

    def __init__(self, limits: Limits, assets: ModelAssets, announce: Callable[[str], None]) -> None:
        self.limits, self._assets, self._announce = limits, replace(assets, pretrained={}), announce
        self._too_slow_from: dict[str, int] = {}
        """For each `model`, the fewest FLOPs with which it has been too slow."""

    def _key(self, card: ModelCard) -> str:
        return f"{self.limits}: {architecture_of(card)}"

    def recall(self, earlier: Ledger, card_of: Callable[[Config], ModelCard], models: list[str]) -> None:
        """Takes over a continued sweep's measurements, so that noise cannot move one of its trials past a limit."""
        for trial in earlier.trials if earlier.sweep.settings.limits == self.limits else ():
            if (footprint := footprint_of(trial)) and trial.config["model"] in models:
                _measured[self._key(card_of(trial.config))] = footprint

    def of(self, card: ModelCard) -> Footprint:
        if (key := self._key(card)) not in _measured:
            try:
                _measured[key] = self._measure(card)
            except HpoError as error:
                raise InputError(
                    f"The size and latency of {card.config['model']} cannot be measured. {error}"
                ) from None
            self._announce(f"Measured {card.config['model']} at {card.image_size} px: {_measured[key]}")
        return _measured[key]

    def broken_limit(self, card: ModelCard, count: Callable[[str], int]) -> str | None:
        """Why the network is over the limits, or None. `count` gives its `num_parameters` or its `flops`.

        Measuring takes seconds, so it is spared where those two counts leave no hope.
        """
        model = card.config["model"]
        if self._key(card) not in _measured:
            if self.limits.size and (megabytes := count("num_parameters") / 1e6) > self.limits.size:
                return f"{model} takes over {megabytes:.3g} MB even in int8, and the limits are {self.limits}"
            if model in self._too_slow_from and count("flops") >= self._too_slow_from[model]:
                return f"this {model} has more FLOPs than one that is too slow for {self.limits}"
        footprint = self.of(card)
        if self.limits.latency and footprint.latency_ms > self.limits.latency:
            self._too_slow_from[model] = min(count("flops"), self._too_slow_from.get(model, count("flops")))
        return None if footprint.meets(self.limits) else f"{model} takes {footprint}, and the limits are {self.limits}"

    def _measure(self, card: ModelCard) -> Footprint:
        import torch

        from hpo.inference.classifier import calibrated_module
        from hpo.inference.export import example_pixels, metadata_of
        from hpo.inference.onnx_file import quantise, write_onnx
        from hpo.models.network import build_network

        with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as scratch:
            module = calibrated_module(build_network(card, self._assets), card).requires_grad_(False)
            for weight in module.parameters():  # The exporter would drop or share those that start at 0 or 1.
                weight.add_(torch.randn_like(weight), alpha=0.01)
            plain, small = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
            write_onnx(module, example_pixels(card)[:2], plain, ["logits"], metadata_of(card))
            is_too_large = self.limits.size and plain.stat().st_size / 1e6 > self.limits.size
            if not is_too_large and (footprint := Footprint.of(plain, int8=False)).meets(self.limits):
                return footprint
            quantise(plain, small)
            return Footprint.of(small, int8=True)


def cost_of_limits(sweep: Sweep) -> str | None:
    """The winner's test score against that of the best sweep beside it that has no limits and the same test images."""
    winner, metric = sweep.snapshot.ranking.winner, sweep.metric.removeprefix("val_")
    if winner is None or winner.test is None:
        return None
    name = metric if metric in winner.test.metrics and metric != "loss" else "accuracy"

    def test_images(folder: Path) -> tuple[str, list[int]]:
        record = SplitRecord.read(folder / SPLIT)
        return record.content_digest, record.splits["test"].tolist()

    scores, own_images = {}, test_images(sweep.folder)
    for folder in sweep_folders(sweep.folder.parent):
        try:
            other = Ledger(folder) if test_images(folder) == own_images else None
        except InputError:  # It is no image sweep, or cannot be read.
            continue
        best = other and not other.sweep.settings.limits and other.sweep.rank(other.trials).winner
        if best and best.test and name in best.test.metrics:
            scores[folder.name] = best.test.metrics[name]
    if not scores:
        return None
    rival = max(scores, key=scores.__getitem__)
    lost = 100 * (scores[rival] - winner.test.metrics[name])
    cost = f"{lost:.1f} points" if lost > 0 else "nothing"
    return f"{cost}: without them, the sweep '{rival}' has a test {name} of {scores[rival]:.4f}"
