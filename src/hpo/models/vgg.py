"""VGG (Simonyan and Zisserman, 2015)."""

from torch import nn

from hpo.models.architectures import VGG_LISTED_WIDTH, ImageSize, is_small, sides
from hpo.models.resnet import Convolution


class VGG(nn.Sequential):
    """A VGG classifier. `hpo.models.architectures` describes the arguments and holds their defaults."""

    def __init__(
        self,
        *,
        image_size: ImageSize,
        channels: int,
        num_classes: int,
        layers: list[int | str],
        batch_norm: bool,
        width: int,
        dropout: float,
        layout: str,
    ) -> None:
        super().__init__()
        self.features = nn.Sequential()
        side = min(sides(image_size))
        for layer in layers:
            if isinstance(layer, int):
                inputs, channels = channels, max(1, layer * width // VGG_LISTED_WIDTH)
                self.features.append(Convolution(inputs, channels, 3, bias=True))
                if batch_norm:
                    self.features.append(nn.BatchNorm2d(channels))
                self.features.append(nn.ReLU(inplace=True))
            elif side > 1:  # A 28 px image is down to one pixel before the fifth pooling.
                self.features.append(nn.MaxPool2d(2))
                side //= 2

        if is_small(layout, image_size):
            self.head = nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels, num_classes)
            )
        else:
            hidden = 4096 * width // VGG_LISTED_WIDTH
            self.head = nn.Sequential(nn.AdaptiveAvgPool2d(7), nn.Flatten())
            for inputs in (channels * 7 * 7, hidden):
                self.head.extend([nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Dropout(dropout)])
            self.head.append(nn.Linear(hidden, num_classes))
