import pytest
import torch
import torch.nn.functional as F

from hpo.models import build
from hpo.models.cpu_kernels.mixed_precision import scaled_dot_product_attention


def outputs_and_gradients(output, inputs):
    upstream = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad(output, inputs, upstream)


@pytest.mark.parametrize("queries", [1, 17])
def test_attention_as_plain_products_equals_the_fused_kernel(queries):
    # Autocast leaves float64 alone, so the comparison is tight.
    qkv = [torch.randn(2, 4, tokens, 6, dtype=torch.float64, requires_grad=True) for tokens in (queries, 17, 17)]
    with torch.autocast("cpu", torch.bfloat16):
        products = scaled_dot_product_attention(*qkv)
    fused = F.scaled_dot_product_attention(*qkv)
    torch.testing.assert_close(outputs_and_gradients(products, qkv), outputs_and_gradients(fused, qkv))


@pytest.mark.parametrize(
    ("mixed", "options", "is_fused"),
    [
        (True, {}, False),
        (False, {}, True),
        (True, {"dropout_p": 0.1}, True),
        (True, {"attn_mask": torch.eye(5, dtype=torch.bool)}, True),
    ],
    ids=["autocast", "fp32", "dropout", "mask"],
)
def test_only_autocast_without_mask_or_dropout_avoids_the_fused_kernel(mixed, options, is_fused, monkeypatch):
    calls = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *arguments: calls.append(arguments))
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        scaled_dot_product_attention(*torch.randn(3, 2, 4, 5, 6), **options)
    assert bool(calls) == is_fused


@pytest.mark.parametrize(("mixed", "error"), [(True, 0.03), (False, 1e-5)])  # bf16 keeps eight bits.
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_vit_in_training_agrees_with_torchs_kernels_in_fp32(norm, mixed, error):
    torch.manual_seed(0)
    model = build("vit", image_size=16, patch_size=4, num_classes=5, dim=32, depth=3, heads=4, norm=norm)
    images = torch.randn(8, 3, 16, 16)

    def results(training, mixed):
        model.train(training)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits, gradients = outputs_and_gradients(model(images).float(), list(model.parameters()))
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    for fast, exact in zip(results(True, mixed), results(False, False), strict=True):
        assert (fast - exact).norm() < error * exact.norm()
