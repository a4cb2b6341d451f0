import pytest
import torch
from torch import nn

from hpo.models import build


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
