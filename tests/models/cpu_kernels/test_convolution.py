import pytest
import torch
import torch.nn.functional as F

from hpo.models import build
from hpo.models.cpu_kernels.convolution import Conv2d, Winograd


def results(output, inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))


@pytest.mark.parametrize("shape", [(2, 2), (4, 4), (2, 6)])
def test_winograds_convolution_equals_torchs(shape):
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in [(3, 4, *shape), (5, 4, 3, 3)]]
    torch.testing.assert_close(results(Winograd.apply(*inputs), inputs), results(F.conv2d(*inputs, padding=1), inputs))


@pytest.mark.parametrize(("mixed", "error"), [(True, 0.01), (False, 1e-5)])
@pytest.mark.parametrize("side", [1, 3, 4])
def test_a_layer_in_training_agrees_with_torchs_kernel_in_fp32(side, mixed, error):
    layer, maps = Conv2d(128, 16, 3, padding=1), torch.randn(4, 128, side, side, requires_grad=True)
    torch.nn.init.normal_(layer.bias)
    inputs = [maps, *layer.parameters()]
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        output = layer(maps)
    for fast, exact in zip(results(output, inputs), results(layer.eval()(maps), inputs), strict=True):
        assert (fast - exact).norm() < error * exact.norm()


@pytest.mark.parametrize("side", [7, 28])
@pytest.mark.parametrize("channels", [1, 3, 4, 7, 8, 12, 16])
def test_a_narrow_strided_shortcut_with_channels_last_agrees_with_float64(channels, side):
    layer = Conv2d(channels, 2 * channels, 1, stride=2, bias=False).to(memory_format=torch.channels_last)
    maps = torch.randn(128, channels, side, side).to(memory_format=torch.channels_last).requires_grad_()
    inputs = [maps, layer.weight]
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    for ours, exact in zip(results(layer(maps), inputs), results(F.conv2d(*doubles, stride=2), doubles), strict=True):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": 3, "padding": 1, "groups": 2},
        {"kernel_size": 3, "padding": 1, "dilation": 2},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 1, "stride": 2, "padding": 1, "in_channels": 8},
        {"kernel_size": 1, "stride": 2, "groups": 2, "in_channels": 8},
    ],
    ids=str,
)
def test_options_that_the_built_in_models_never_use_act_as_in_torch(options):
    layer = Conv2d(**{"in_channels": 128, "out_channels": 4} | options)
    maps = torch.randn(2, layer.in_channels, 4, 4)
    torch.testing.assert_close(layer(maps), torch.nn.Conv2d.forward(layer, maps))


def autograd_node_names(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in found:
            found.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.name() for step in found}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_training_takes_winograd_in_any_dtype_and_inference_does_not(dtype):
    network = build("vgg", image_size=8, num_classes=3, layers=[128, 128]).to(dtype)
    images = torch.randn(2, 3, 8, 8, dtype=dtype)
    logits = network(images)
    assert "WinogradBackward" in autograd_node_names(logits)
    logits.sum().backward()
    assert {weight.grad.dtype for weight in network.parameters()} == {dtype}
    assert "WinogradBackward" not in autograd_node_names(network.eval()(images))
