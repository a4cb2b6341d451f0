import pytest
import torch

from hpo.models import build

NETWORKS = {"vit": {"dim": 16, "depth": 2, "heads": 2, "patch_size": 4}, "vgg": {"layers": [128, 128]}}


def steps_back_from(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in found:
            found.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.name() for step in found}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "short_cut"), [("vit", "ProductAttentionBackward"), ("vgg", "WinogradBackward")])
def test_training_takes_them_in_any_type_and_inference_does_not(name, short_cut, dtype):
    network = build(name, image_size=8, num_classes=3, **NETWORKS[name]).to(dtype)
    images = torch.randn(2, 3, 8, 8, dtype=dtype)
    logits = network(images)
    assert short_cut in steps_back_from(logits)
    logits.sum().backward()
    assert {weight.grad.dtype for weight in network.parameters()} == {dtype}
    assert short_cut not in steps_back_from(network.eval()(images))
