"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.models.architectures import VIT_STEM_CHANNELS, ImageSize, default_patch_size, mlp_width, sides
from hpo.models.attention import Attention
from hpo.models.dropout import Dropout
from hpo.models.transformer import Block, Encoder, layer_norm


def patchify(images: Tensor, size: int) -> Tensor:
    """Cuts images into contiguous squares, row by row."""
    pixels = rearrange(images, "b c h w -> b h w c")  # In two steps, the gradient keeps its channels last.
    return rearrange(pixels, "b (row ph) (col pw) c -> b (row col) (ph pw c)", ph=size, pw=size)


class PatchEmbedding(nn.Conv2d):
    """A strided convolution, computed as the one matrix product that it amounts to, which is faster."""

    def __init__(self, channels: int, dim: int, size: int) -> None:
        super().__init__(channels, dim, size, stride=size)

    def forward(self, input: Tensor) -> Tensor:
        weight = rearrange(self.weight, "dim c ph pw -> dim (ph pw c)")
        return F.linear(patchify(input, self.stride[0]), weight, self.bias)


class ViT(nn.Module):
    """The settings and their defaults are declared in `hpo.models.architectures`."""

    def __init__(
        self,
        *,
        image_size: ImageSize,
        channels: int,
        num_classes: int,
        dim: int,
        depth: int,
        heads: int,
        dim_head: int | None,
        patch_size: int | None,
        mlp_ratio: float,
        mlp_dim: int | None,
        qkv_bias: bool,
        dropout: float,
        attention_dropout: float,
        projection_dropout: float | None,
        embedding_dropout: float | None,
        drop_path: float,
        norm: str,
        pool: str,
        conv_stem: bool,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.patch_size = patch_size or default_patch_size(image_size)
        height, width = sides(image_size)
        tokens = (height // self.patch_size) * (width // self.patch_size) + (pool == "cls")

        self.stem = _conv_stem(channels) if conv_stem else nn.Identity()
        self.embed = PatchEmbedding(VIT_STEM_CHANNELS if conv_stem else channels, dim, self.patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim)) if pool == "cls" else None
        self.position = nn.Parameter(nn.init.normal_(torch.empty(1, tokens, dim), std=0.02))
        self.embedding_dropout = Dropout(dropout if embedding_dropout is None else embedding_dropout)

        def block(index: int) -> Block:
            attention = Attention(
                dim=dim,
                heads=heads,
                dim_head=dim_head or dim // heads,
                qkv_bias=qkv_bias,
                dropout=attention_dropout,
                projection_dropout=dropout if projection_dropout is None else projection_dropout,
            )
            return Block(
                attention,
                dim=dim,
                mlp_dim=mlp_width(dim, mlp_ratio, mlp_dim),
                dropout=dropout,
                drop_path=drop_path * (index + 1) / depth,
                pre_norm=norm == "pre",
            )

        if encoder is None:
            encoder = Encoder([block(i) for i in range(depth)], first_only=pool == "cls" and bool(num_classes))
        self.encoder = encoder
        # A post-norm block already ends in a LayerNorm.
        self.norm = layer_norm(dim) if norm == "pre" else nn.Identity()
        self.head = nn.Linear(dim, num_classes) if num_classes else None

    def forward(self, images: Tensor, may_attend: Tensor | None = None) -> Tensor:
        """Returns logits, or without a head all tokens, the class token first.

        `may_attend` is True for what can be looked at: (batch, patch) hides whole patches, and
        (batch, query patch, key patch) hides pairs.
        """
        x: Tensor = self.embed(self.stem(images))
        # Under mixed precision on a CPU, tokens stay in 16 bits: converting them at each layer is a sixth of a step.
        dtype = x.dtype if x.is_cpu else self.position.dtype
        if self.class_token is not None:
            x = torch.cat([self.class_token.to(x.dtype).expand(x.shape[0], -1, -1), x], dim=1)
        x = self.embedding_dropout(x + self.position.to(dtype))
        x = self.encoder(x) if may_attend is None else self.encoder(x, self._token_mask(may_attend))
        tokens: Tensor = self.norm(x)
        if self.head is None:
            return tokens
        logits: Tensor = self.head(self._pool(tokens, may_attend))
        return logits

    def _token_mask(self, may_attend: Tensor) -> Tensor:
        pairs = may_attend.ndim == 3
        mask = may_attend if pairs else rearrange(may_attend, "b k -> b 1 k")
        return mask if self.class_token is None else F.pad(mask, (1, 0, int(pairs), 0), value=True)

    def _pool(self, tokens: Tensor, may_attend: Tensor | None) -> Tensor:
        if self.class_token is not None:
            return tokens[:, 0]
        if may_attend is None or may_attend.ndim == 3:
            return tokens.mean(dim=1)
        visible = rearrange(may_attend, "b n -> b n 1")
        return (tokens * visible).sum(dim=1) / visible.sum(dim=1).clamp(min=1)


def _conv_stem(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, VIT_STEM_CHANNELS, 3, padding=1, bias=False),
        nn.BatchNorm2d(VIT_STEM_CHANNELS),
        nn.ReLU(inplace=True),
    )
