import pytest
import torch

from hpo.models import build


def steps_back_from(tensor):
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
    assert "WinogradBackward" in steps_back_from(logits)
    logits.sum().backward()
    assert {weight.grad.dtype for weight in network.parameters()} == {dtype}
    assert "WinogradBackward" not in steps_back_from(network.eval()(images))
