import numpy as np
import pytest
import torch
from torch import nn

from hpo.inference.onnx_file import open_session, quantise, write_onnx
from hpo.models.kernel_head import KernelHead


class Hybrid(nn.Module):
    """A convolution, a layer on its tokens, and a head."""

    def __init__(self):
        super().__init__()
        self.patches, self.mlp, self.head = nn.Conv2d(3, 256, 8, 8), nn.Linear(256, 256), nn.Linear(256, 5)

    def forward(self, pixels):
        return self.head(self.mlp(self.patches(pixels / 255).flatten(2).mT).relu().mean(dim=1))


def test_int8_takes_a_quarter_of_the_size_keeps_the_logits_and_names_no_path(tmp_path, capfd):
    torch.manual_seed(0)
    module, pixels = Hybrid().eval().requires_grad_(False), 255 * torch.rand(2, 3, 32, 32)
    write_onnx(module, pixels, plain := tmp_path / "plain.onnx", ["logits"], {"classes": "[]"})
    quantise(plain, small := tmp_path / "small.onnx")
    assert capfd.readouterr() == ("", "")
    assert small.stat().st_size / plain.stat().st_size == pytest.approx(0.27, abs=0.02)
    assert b"MatMulInteger" in small.read_bytes() and b"test_onnx_file" not in plain.read_bytes()
    session = open_session(small)
    (logits,) = session.run(None, {"pixels": pixels.numpy()})
    assert np.abs(logits - module(pixels).numpy()).max() < 0.03 * np.abs(logits).max()
    assert session.get_modelmeta().custom_metadata_map["classes"] == "[]"


def test_a_kernel_heads_weights_still_cancel_in_int8(tmp_path):
    torch.manual_seed(0)
    head, points = KernelHead(4, 1000, 5).requires_grad_(False), torch.rand(2, 4)
    large = 100 * torch.randn(5, 500)
    head.weight.copy_(torch.cat([large + 0.1 * torch.rand(5, 500), -large], dim=1))
    write_onnx(head, points, plain := tmp_path / "plain.onnx", ["logits"], {})
    quantise(plain, small := tmp_path / "small.onnx")
    (logits,) = open_session(small).run(None, {"pixels": points.numpy()})
    assert logits == pytest.approx(head(points).numpy(), abs=0.02)
