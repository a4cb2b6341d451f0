"""Image classifiers by name: `build("resnet50", image_size=224, channels=3, num_classes=1000)`."""

from hpo.models.table import build

__all__ = ["build"]
