import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hpo.models import build
from hpo.models.transformer import attend


def block(norm="pre"):
    model = build("vit", image_size=8, num_classes=2, dim=12, heads=3, mlp_dim=20, depth=1, norm=norm)
    return model.encoder.blocks[0]


def test_each_sublayer_has_a_layer_norm_of_its_own():
    ours = block()
    ours(torch.randn(2, 5, 12)).square().sum().backward()
    first, second = (module.weight for module in ours.modules() if isinstance(module, nn.LayerNorm))
    assert first is not second
    assert first.grad.any() and second.grad.any()


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_block_equals_torchs_encoder_layer(norm):
    theirs = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", 1e-6, batch_first=True, norm_first=norm == "pre")
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours, attention = block(norm), theirs.self_attn
    ours.attention.qkv.load_state_dict({"weight": attention.in_proj_weight, "bias": attention.in_proj_bias})
    ours.attention.projection, ours.mlp[0], ours.mlp[3] = attention.out_proj, theirs.linear1, theirs.linear2
    ours.attention_norm.load_state_dict(theirs.norm1.state_dict())
    ours.mlp_norm.load_state_dict(theirs.norm2.state_dict())
    tokens = torch.randn(2, 5, 12)
    torch.testing.assert_close(ours(tokens), theirs(tokens))


def test_attention_as_plain_products_equals_the_fused_kernel():
    torch.manual_seed(0)
    inputs, upstream = torch.randn(3, 2, 4, 17, 16).bfloat16(), torch.randn(2, 4, 17, 16)
    fast, exact = inputs.clone().requires_grad_(), inputs.float().requires_grad_()
    outputs = attend(*fast, None, 0.0).float(), F.scaled_dot_product_attention(*exact)
    for output in outputs:
        output.backward(upstream)
    torch.testing.assert_close(*outputs, atol=0.03, rtol=0.02)  # bf16 keeps eight bits.
    torch.testing.assert_close(fast.grad.float(), exact.grad, atol=0.03, rtol=0.02)
