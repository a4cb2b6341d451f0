"""Gets the images to the nodes of a cluster."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo.core.errors import InputError
from hpo.engine.resources import TrialResources
from hpo.vision.data.image_set import ImageSet, MappedPixels

_SHARE_OF_OBJECT_STORE = 0.5


def for_cluster(images: ImageSet, trial_resources: TrialResources) -> ImageSet:
    """Pixels that fit travel in the object store. Larger ones must be at the same path on every node."""
    if not isinstance(pixels := images.pixels, MappedPixels):
        return images
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if pixels.nbytes <= _SHARE_OF_OBJECT_STORE * min(node["Resources"]["object_store_memory"] for node in nodes):
        return replace(images, pixels=pixels[np.arange(pixels.shape[0])])

    def exists(path: Path) -> bool:
        return path.exists()

    look = ray.remote(num_cpus=0)(exists)
    for node in (node for node in nodes if trial_resources.fits(node["Resources"])):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        if not ray.get(look.options(scheduling_strategy=there).remote(pixels.path)):
            raise InputError(
                f"The node {node['NodeManagerAddress']} ({node['NodeManagerHostname']}) has no {pixels.path}. At "
                f"{pixels.nbytes / 1e6:,.0f} MB the images do not fit Ray's object store, so set HPO_CACHE to a "
                "folder that all nodes share, or start the nodes with more --object-store-memory."
            )
    return images
