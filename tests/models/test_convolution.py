import pytest
import torch

from hpo.models.convolution import Convolution


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (4, 4), (3, 5)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_matrix_product_equals_the_convolution(shape, bias):
    layer = Convolution(3, 5, 3, bias=bias).double()
    maps = torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(2, 5, *shape, dtype=torch.float64)
    results = [
        (output, torch.autograd.grad(output, [maps, *layer.parameters()], upstream))
        for output in (layer.as_product(maps), layer(maps))
    ]
    torch.testing.assert_close(*results)
