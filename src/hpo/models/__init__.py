"""Built-in image classifiers, by name: `build("resnet50", image_size=224, channels=3, num_classes=1000)`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpo.models.registry import build

__all__ = ["build"]


def __getattr__(name: str) -> Any:
    # `build` is imported on first use, so that importing `architectures`, `sizes` or `card` does not load torch.
    if name == "build":
        from hpo.models.registry import build

        return build
    raise AttributeError(f"module 'hpo.models' has no attribute {name!r}")
