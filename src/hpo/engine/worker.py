"""The Tune trainable: a reused actor that carries out one job per Tune trial."""

import os
from dataclasses import dataclass
from typing import Any

from ray import tune

from hpo.engine.checkpoint_actor import RemoteCheckpointIO
from hpo.models.card import ModelAssets
from hpo.vision.data.image_set import ImageSet


@dataclass(frozen=True)
class WorkerContext:
    """What every job of a sweep needs. It reaches each worker once, through the object store."""

    images: ImageSet
    assets: ModelAssets
    checkpoint_actor: Any
    cpus: float
    gpus: float


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], context: WorkerContext) -> None:  # type: ignore[override]
        if home := os.environ.get("HPO_REAL_HOME"):  # A private Ray is started with another HOME.
            os.environ["HOME"] = home
        # Imported here, so that the driver, which only names this class, does without torch.
        from hpo.vision.data.batch_loader import BatchLoader
        from hpo.vision.training.device import set_up_device

        self.context = context
        self.loader = BatchLoader(context.images, set_up_device(context.cpus, context.gpus), context.gpus or 1.0)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        from hpo.vision.training.jobs import run_job

        job = self.config["job"]
        return {
            "done": True,
            "outcome": run_job(
                job, self.loader, self.context.assets, RemoteCheckpointIO(self.context.checkpoint_actor, job)
            ),
        }
