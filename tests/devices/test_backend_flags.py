import pytest
import torch
import torch.nn.functional as F

from hpo.devices.backend_flags import true_fp32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_true_fp32_overrules_a_lower_precision_and_then_restores_it(device):
    torch.manual_seed(0)
    maps, kernel, matrix = (
        torch.randn(shape, device=device) for shape in [(8, 64, 16, 16), (64, 64, 3, 3), (256, 256)]
    )
    torch.set_float32_matmul_precision("medium")  # As a builder might.
    try:
        with true_fp32():
            found = F.conv2d(maps, kernel), matrix @ matrix
            assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    exact = F.conv2d(maps.double(), kernel.double()), matrix.double() @ matrix.double()
    torch.testing.assert_close(found, exact, rtol=0, atol=2e-3, check_dtype=False)  # TF32 is off by 0.02 or more.
