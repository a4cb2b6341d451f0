import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

from hpo.models import build
from hpo.models.attention import Attention, ProductAttention


def outputs_and_gradients(function, *inputs):
    output = function()
    upstream = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad(output, inputs, upstream)


def test_attention_as_plain_products_equals_the_fused_kernel():
    packed = torch.randn(2, 17, 3 * 4 * 6, dtype=torch.float64, requires_grad=True)

    def fused():
        q, k, v = rearrange(packed, "b n (qkv h d) -> qkv b h n d", qkv=3, h=4)
        return rearrange(F.scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)")

    ours = outputs_and_gradients(lambda: ProductAttention.apply(packed, 4), packed)
    torch.testing.assert_close(ours, outputs_and_gradients(fused, packed))


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_the_first_tokens_short_cut_equals_the_first_of_all_tokens(qkv_bias):
    attention = Attention(dim=10, heads=3, dim_head=4, qkv_bias=qkv_bias, dropout=0, projection_dropout=0)
    tokens = torch.randn(2, 7, 10, requires_grad=True)
    inputs = tokens, *attention.parameters()
    short = outputs_and_gradients(lambda: attention.projection(attention._for_first_token(tokens)), *inputs)
    torch.testing.assert_close(short, outputs_and_gradients(lambda: attention.eval()(tokens)[:, :1], *inputs))


@pytest.mark.parametrize(("mixed", "error"), [(True, 0.03), (False, 1e-5)])  # bf16 keeps eight bits.
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_vit_in_training_agrees_with_torchs_kernels_in_fp32(norm, mixed, error):
    torch.manual_seed(0)
    model = build("vit", image_size=16, patch_size=4, num_classes=5, dim=32, depth=3, heads=4, norm=norm)
    images = torch.randn(8, 3, 16, 16)

    def results(training, mixed):
        model.train(training)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits, gradients = outputs_and_gradients(lambda: model(images).float(), *model.parameters())
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    for fast, exact in zip(results(True, mixed), results(False, False), strict=True):
        assert (fast - exact).norm() < error * exact.norm()
