import pytest
import torch
from torch import nn

from hpo.models import build
from hpo.models.vit import Attention, DropPath, patchify


def vit(**settings):
    torch.manual_seed(0)
    usual = {"image_size": 8, "channels": 1, "num_classes": 3, "patch_size": 4, "dim": 12, "depth": 2, "heads": 2}
    return build("vit", **usual | settings)


def test_patches_are_contiguous_squares():
    patches = patchify(torch.arange(16).view(1, 1, 4, 4), size=2)
    assert patches[0].tolist() == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


def test_heads_need_not_divide_dim_when_dim_head_is_given():
    model = vit(heads=5, dim_head=7, qkv_bias=False, mlp_dim=9)
    block = model.encoder.blocks[0]
    assert (block.attention.qkv.weight.shape, block.attention.qkv.bias) == ((105, 12), None)
    assert block.mlp[0].out_features == 9
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dropout": 0.2}, (0.2, 0, 0.2, 0.2)),
        (
            {"dropout": 0.2, "attention_dropout": 0.1, "projection_dropout": 0, "embedding_dropout": 0.3},
            (0.2, 0.1, 0, 0.3),
        ),
    ],
)
def test_dropout_is_the_default_for_projection_and_embedding_only(settings, expected):
    model = vit(**settings)
    attention, mlp = model.encoder.blocks[0].attention, model.encoder.blocks[0].mlp
    assert (mlp[2].p, attention.dropout, attention.projection_dropout.p, model.embedding_dropout.p) == expected


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_a_hidden_patch_has_no_say(pool):
    model, images = vit(pool=pool), torch.rand(2, 1, 8, 8)
    altered = images.clone()
    altered[..., 4:, 4:] = 9
    may_attend = torch.tensor([[True, True, True, False]] * 2)
    torch.testing.assert_close(model(altered, may_attend), model(images, may_attend))
    assert not torch.allclose(model(altered), model(images), atol=1e-4)


def test_a_mask_of_pairs_keeps_patches_apart():
    model, images = vit(num_classes=0, pool="mean"), torch.rand(1, 1, 8, 8)
    altered = images.clone()
    altered[..., :4, :4] = 9
    only_itself = torch.eye(4, dtype=torch.bool)[None]
    changed = (model(altered, only_itself) - model(images, only_itself)).abs().amax(dim=-1) > 1e-6
    assert changed.tolist() == [[True, False, False, False]]


@pytest.mark.parametrize(("pool", "tokens"), [("cls", 5), ("mean", 4)])
def test_without_a_head_it_gives_tokens(pool, tokens):
    assert vit(num_classes=0, pool=pool)(torch.rand(2, 1, 8, 8)).shape == (2, tokens, 12)


def test_a_callers_encoder_takes_the_place_of_the_blocks():
    encoder = nn.TransformerEncoderLayer(12, 2, batch_first=True)
    model = vit(encoder=encoder)
    model(torch.rand(2, 1, 8, 8)).square().sum().backward()
    assert model.encoder is encoder
    assert encoder.linear1.weight.grad.any()


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_computing_only_the_class_token_changes_no_output_or_gradient(norm):
    fast, plain, images = vit(norm=norm).double(), vit(norm=norm).double(), torch.rand(3, 1, 8, 8).double()
    plain.encoder.first_only = False
    outputs = [model(images) for model in (fast, plain)]
    for output in outputs:
        output.square().sum().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (fast, plain)))


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_attention_for_the_class_token_alone_equals_the_first_of_all_tokens(qkv_bias):
    attention = Attention(dim=10, heads=3, dim_head=4, qkv_bias=qkv_bias, dropout=0, projection_dropout=0)
    tokens = torch.randn(2, 7, 10, requires_grad=True)
    outputs = attention(tokens, first_only=True), attention(tokens)[:, :1]
    torch.testing.assert_close(*outputs)
    inputs = tokens, *attention.parameters()
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_vit_trains_in_any_dtype(dtype):
    model = vit().to(dtype)
    model(torch.randn(2, 1, 8, 8, dtype=dtype)).sum().backward()
    assert {weight.grad.dtype for weight in model.parameters()} == {dtype}


def first_block(norm="pre"):
    model = build("vit", image_size=8, num_classes=2, dim=12, heads=3, mlp_dim=20, depth=1, norm=norm)
    return model.encoder.blocks[0]


def test_each_sublayer_has_a_layer_norm_of_its_own():
    ours = first_block()
    ours(torch.randn(2, 5, 12)).square().sum().backward()
    first, second = (module.weight for module in ours.modules() if isinstance(module, nn.LayerNorm))
    assert first is not second
    assert first.grad.any() and second.grad.any()


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_block_equals_torchs_encoder_layer(norm):
    theirs = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", 1e-6, batch_first=True, norm_first=norm == "pre")
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours, attention = first_block(norm), theirs.self_attn
    ours.attention.qkv.load_state_dict({"weight": attention.in_proj_weight, "bias": attention.in_proj_bias})
    ours.attention.projection, ours.mlp[0], ours.mlp[3] = attention.out_proj, theirs.linear1, theirs.linear2
    ours.attention_norm.load_state_dict(theirs.norm1.state_dict())
    ours.mlp_norm.load_state_dict(theirs.norm2.state_dict())
    tokens = torch.randn(2, 5, 12)
    torch.testing.assert_close(ours(tokens), theirs(tokens))


def test_stochastic_depth_silences_whole_images():
    torch.manual_seed(0)
    sums = DropPath(0.5)(torch.ones(200, 3, 2)).sum(dim=(1, 2))
    assert set(sums.tolist()) == {0, 12}
