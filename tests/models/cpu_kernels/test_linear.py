import pytest
import torch
import torch.nn.functional as F

from hpo.models.cpu_kernels import Linear


@pytest.mark.parametrize("tokens", [slice(None), slice(1)], ids=["all", "a strided view"])
@pytest.mark.parametrize("batch", [1, 20])
def test_inference_equals_a_matrix_product(batch, tokens):
    layer, inputs = Linear(48, 96), torch.randn(batch, 17, 48)[:, tokens]
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), F.linear(inputs, layer.weight, layer.bias))


def test_an_export_holds_a_linear_layer_and_no_convolution():
    with torch.no_grad():
        program = torch.export.export(Linear(8, 4), (torch.randn(2, 3, 8),))
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.aten.linear.default]
