"""The Vision Transformer (Dosovitskiy et al., 2021): attention, block, encoder, patch embedding, and the model.

Tokens have the shape (batch, token, dim). If there is a class token, it comes first.
"""

from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.models.architectures import VIT_STEM_CHANNELS, ImageSize, default_patch_size, mlp_width, sides
from hpo.models.cpu_kernels import Dropout, residual_dtype, scaled_dot_product_attention


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(
        self, *, dim: int, heads: int, dim_head: int, qkv_bias: bool, dropout: float, projection_dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * heads * dim_head, bias=qkv_bias)
        self.projection = nn.Linear(heads * dim_head, dim)
        self.projection_dropout = Dropout(projection_dropout)

    def forward(self, tokens: Tensor, may_attend: Tensor | None = None, first_only: bool = False) -> Tensor:
        """With `first_only`, only the first token queries, and the output is (batch, 1, dim)."""
        q, k, v = rearrange(self.qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads).unbind()
        if first_only:
            q = q[:, :, :1]
            may_attend = None if may_attend is None else may_attend[:, :, :1]
        attended = scaled_dot_product_attention(q, k, v, may_attend, self.dropout if self.training else 0.0)
        output: Tensor = self.projection_dropout(self.projection(rearrange(attended, "b h n d -> b n (h d)")))
        return output


class DropPath(nn.Dropout):
    """Stochastic depth: zeroes a residual branch's whole output for a random fraction `p` of the images."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return input * F.dropout(input.new_ones(len(input), 1, 1), self.p)


def layer_norm(dim: int) -> nn.LayerNorm:
    return nn.LayerNorm(dim, eps=1e-6)


class Block(nn.Module):
    """A transformer block: attention, then an MLP, each with its own residual connection and LayerNorm."""

    def __init__(
        self, attention: Attention, *, dim: int, mlp_dim: int, dropout: float, drop_path: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.attention_norm = layer_norm(dim)
        self.attention = attention
        self.mlp_norm = layer_norm(dim)
        self.mlp = nn.Sequential(
            nn.Linear(dim, mlp_dim), nn.GELU(), Dropout(dropout), nn.Linear(mlp_dim, dim), Dropout(dropout)
        )
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, may_attend: Tensor | None = None, first_only: bool = False) -> Tensor:
        """With `first_only`, attention's query and the MLP run for the first token alone, giving (batch, 1, dim)."""
        x = tokens[:, :1] if first_only else tokens
        if self.pre_norm:
            x = x + self.drop_path(self.attention(self.attention_norm(tokens), may_attend, first_only))
            x = x + self.drop_path(self.mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + self.drop_path(self.attention(tokens, may_attend, first_only)))
            x = self.mlp_norm(x + self.drop_path(self.mlp(x)))
        return cast(Tensor, x)


class Encoder(nn.Module):
    """A stack of blocks.

    With `first_only`, the last block computes only the class token. A classifier reads no other token, so its
    logits and gradients are unchanged, and most of one block's work is saved.
    """

    def __init__(self, blocks: list[Block], *, first_only: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.first_only = first_only

    def forward(self, tokens: Tensor, may_attend: Tensor | None = None) -> Tensor:
        """`may_attend` is (batch, query, key), or (batch, 1, key) if all queries share one mask."""
        if may_attend is not None:
            may_attend = rearrange(may_attend, "b q k -> b 1 q k")
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            tokens = block(tokens, may_attend, self.first_only and is_last)
        return tokens


def patchify(images: Tensor, size: int) -> Tensor:
    """Cuts images into square patches, row by row, giving (batch, patch, size * size * channel)."""
    pixels = rearrange(images, "b c h w -> b h w c")  # In two steps, the gradient keeps its channels last.
    return rearrange(pixels, "b (row ph) (col pw) c -> b (row col) (ph pw c)", ph=size, pw=size)


class PatchEmbedding(nn.Conv2d):
    """Embeds patches with the weights of a strided convolution, applied as one matrix product, which is faster."""

    def __init__(self, channels: int, dim: int, size: int) -> None:
        super().__init__(channels, dim, size, stride=size)

    def forward(self, input: Tensor) -> Tensor:
        weight = rearrange(self.weight, "dim c ph pw -> dim (ph pw c)")
        return F.linear(patchify(input, self.stride[0]), weight, self.bias)


def _conv_stem(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, VIT_STEM_CHANNELS, 3, padding=1, bias=False),
        nn.BatchNorm2d(VIT_STEM_CHANNELS),
        nn.ReLU(inplace=True),
    )


class ViT(nn.Module):
    """A ViT classifier. `hpo.models.architectures` describes the arguments and holds their defaults."""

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
        num_patches = (height // self.patch_size) * (width // self.patch_size)
        num_tokens = num_patches + 1 if pool == "cls" else num_patches

        self.stem = _conv_stem(channels) if conv_stem else nn.Identity()
        self.embed = PatchEmbedding(VIT_STEM_CHANNELS if conv_stem else channels, dim, self.patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim)) if pool == "cls" else None
        self.position = nn.Parameter(nn.init.normal_(torch.empty(1, num_tokens, dim), std=0.02))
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
        """Returns logits, or all tokens if the model was built with `num_classes=0`.

        `may_attend` is a boolean mask in which True allows attention. With the shape (batch, patch) it hides whole
        patches, and with (batch, query patch, key patch) it hides single patches from one another.
        """
        x: Tensor = self.embed(self.stem(images))
        if self.class_token is not None:
            x = torch.cat([self.class_token.to(x.dtype).expand(x.shape[0], -1, -1), x], dim=1)
        x = self.embedding_dropout(x + self.position.to(residual_dtype(x, self.position.dtype)))
        x = self.encoder(x) if may_attend is None else self.encoder(x, self._token_mask(may_attend))
        tokens: Tensor = self.norm(x)
        if self.head is None:
            return tokens
        logits: Tensor = self.head(self._pool(tokens, may_attend))
        return logits

    def _token_mask(self, may_attend: Tensor) -> Tensor:
        """Turns a mask over patches into a mask over tokens, in which the class token is never hidden."""
        is_pairwise = may_attend.ndim == 3
        mask = may_attend if is_pairwise else rearrange(may_attend, "b k -> b 1 k")
        return mask if self.class_token is None else F.pad(mask, (1, 0, int(is_pairwise), 0), value=True)

    def _pool(self, tokens: Tensor, may_attend: Tensor | None) -> Tensor:
        """The class token, or else the mean of the patches that are not hidden."""
        if self.class_token is not None:
            return tokens[:, 0]
        if may_attend is None or may_attend.ndim == 3:
            return tokens.mean(dim=1)
        visible = rearrange(may_attend, "b n -> b n 1")
        return (tokens * visible).sum(dim=1) / visible.sum(dim=1).clamp(min=1)
