"""ResNet (He et al., 2016), with the bottleneck's stride on its 3x3 convolution."""

from torch import Tensor, nn

from hpo.models.architectures import ImageSize, is_small
from hpo.models.convolution import Convolution


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [Convolution(inputs, outputs, size, stride=stride), nn.BatchNorm2d(outputs)]


def _activated(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [*_normed(inputs, outputs, size, stride), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, *, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            branch = _activated(inputs, width, 1) + _activated(width, width, 3, stride)
            branch += _normed(width, self.outputs, 1)
        else:
            branch = _activated(inputs, width, 3, stride) + _normed(width, width, 3)
        self.branch = nn.Sequential(*branch)
        same_shape = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same_shape else nn.Sequential(*_normed(inputs, self.outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu_()


class ResNet(nn.Sequential):
    def __init__(
        self,
        *,
        image_size: ImageSize,
        channels: int,
        num_classes: int,
        layers: list[int],
        block: str,
        width: int,
        dropout: float,
        layout: str,
    ) -> None:
        super().__init__()
        if is_small(layout, image_size):
            self.stem = nn.Sequential(*_activated(channels, width, 3))
        else:
            self.stem = nn.Sequential(*_activated(channels, width, 7, 2), nn.MaxPool2d(3, stride=2, padding=1))

        self.blocks = nn.Sequential()
        features = width
        for stage, count in enumerate(layers):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                residual = Residual(features, width * 2**stage, stride=stride, bottleneck=block == "bottleneck")
                self.blocks.append(residual)
                features = residual.outputs

        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, num_classes)
        )
