"""The Tune trainable: a reused actor that carries out one job per Tune trial."""

import os
from dataclasses import dataclass
from typing import Any

from ray import tune

from hpo.data.image_set import ImageSet
from hpo.domain.assets import Assets
from hpo.engine.depot import DepotShelf


@dataclass(frozen=True)
class Kit:
    """What every job of a sweep needs. It reaches each worker once, through the object store."""

    images: ImageSet
    assets: Assets
    depot: Any
    cpus: float
    gpus: float


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], kit: Kit) -> None:  # type: ignore[override]
        if home := os.environ.get("HPO_REAL_HOME"):  # A private Ray is started with another HOME.
            os.environ["HOME"] = home
        # Imported here, so that the driver, which only names this class, does without torch.
        from hpo.data.feed import Feed
        from hpo.training.device import claim_device

        self.kit = kit
        self.feed = Feed(kit.images, claim_device(kit.cpus, kit.gpus), kit.gpus or 1.0)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        from hpo.training.jobs import run_job

        job = self.config["job"]
        return {"done": True, "outcome": run_job(job, self.feed, self.kit.assets, DepotShelf(self.kit.depot, job))}
