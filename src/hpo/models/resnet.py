"""ResNet (He et al., 2016), with the bottleneck's stride on its 3x3 convolution."""

from torch import Tensor, nn

from hpo.models import cpu_kernels
from hpo.models.architectures import ImageSize, is_small


class Convolution(cpu_kernels.Conv2d):
    """A convolution with "same" padding and Kaiming initialisation. VGG is built from it too."""

    def __init__(self, inputs: int, outputs: int, size: int, *, stride: int = 1, bias: bool = False) -> None:
        super().__init__(inputs, outputs, size, stride=stride, padding=size // 2, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def _conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [Convolution(inputs, outputs, size, stride=stride), nn.BatchNorm2d(outputs)]


def _conv_bn_relu(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [*_conv_bn(inputs, outputs, size, stride), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    """A basic or bottleneck residual block. `outputs` is its number of output channels."""

    def __init__(self, inputs: int, width: int, *, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            branch = _conv_bn_relu(inputs, width, 1) + _conv_bn_relu(width, width, 3, stride)
            branch += _conv_bn(width, self.outputs, 1)
        else:
            branch = _conv_bn_relu(inputs, width, 3, stride) + _conv_bn(width, width, 3)
        self.branch = nn.Sequential(*branch)
        same_shape = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same_shape else nn.Sequential(*_conv_bn(inputs, self.outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu_()


class ResNet(nn.Sequential):
    """A ResNet classifier. `hpo.models.architectures` describes the arguments and holds their defaults."""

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
            self.stem = nn.Sequential(*_conv_bn_relu(channels, width, 3))
        else:
            self.stem = nn.Sequential(*_conv_bn_relu(channels, width, 7, 2), nn.MaxPool2d(3, stride=2, padding=1))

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
