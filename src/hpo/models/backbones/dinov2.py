"""DINOv2 (Oquab et al., 2023), which loads the weights that are published for transformers.

It is the starter's usual backbone, and importing transformers would take a tenth of a short budget. Here the last
block also computes only the class token, if that is all that the head reads of it.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from hpo.models.cpu_kernels import Linear, scaled_dot_product_attention
from hpo.models.vit import DropPath, PatchEmbedding

_PUBLISHED_NAMES = {
    r"^embeddings\.patches\.": "embeddings.patch_embeddings.projection.",
    r"^blocks\.": "encoder.layer.",
    r"\.(query|key|value)\.": r".attention.attention.\1.",
    r"(?<=\d)\.projection\.": ".attention.output.dense.",
    r"\.(fc\d)\.": r".mlp.\1.",
}


def published_name(name: str) -> str:
    """The name that one of this model's tensors has in the published files."""
    for pattern, replacement in _PUBLISHED_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class Embeddings(nn.Module):
    def __init__(self, *, dim: int, patch_size: int, published_size: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        positions = torch.empty(1, 1 + (published_size // patch_size) ** 2, dim)
        self.position_embeddings = nn.Parameter(nn.init.normal_(positions, std=0.02))
        self.patches = PatchEmbedding(3, dim, patch_size)
        self._frozen_grids: dict[tuple[int, ...], Tensor] = {}

    def forward(self, images: Tensor) -> Tensor:
        patch_size = self.patches.stride[0]
        side = images.shape[-1] // patch_size
        patches = self.patches(images[..., : side * patch_size, : side * patch_size])
        grid = self._position_grid(side)
        class_token = self.cls_token + self.position_embeddings[:, :1]
        return torch.cat([class_token.expand(images.shape[0], -1, -1), patches + grid], dim=1)

    def _position_grid(self, side: int) -> Tensor:
        """The patches' position embeddings for a grid of this side. While they are frozen, they are resized once."""
        positions = self.position_embeddings
        if positions.requires_grad or torch.compiler.is_compiling():
            return _resized_grid(positions, side)
        key = side, positions.data_ptr(), positions._version  # Moving or loading the weights changes one of these.
        if key not in self._frozen_grids:
            self._frozen_grids = {key: _resized_grid(positions, side)}
        return self._frozen_grids[key]


def _resized_grid(positions: Tensor, side: int) -> Tensor:
    grid = rearrange(positions[:, 1:], "1 (row col) d -> 1 d row col", row=math.isqrt(positions.shape[1] - 1))
    return rearrange(F.interpolate(grid, (side, side), mode="bicubic"), "1 d row col -> 1 (row col) d")


def drop_patches(tokens: Tensor, fraction: float) -> Tensor:
    """Keeps the class token, and a random choice of each image's patches (Liu et al., 2023, "PatchDropout")."""
    order = torch.rand(len(tokens), tokens.shape[1] - 1, device=tokens.device).argsort(dim=1)
    kept = 1 + order[:, : max(1, round((1 - fraction) * order.shape[1]))]
    indices = repeat(F.pad(kept, (1, 0)), "b n -> b n d", d=tokens.shape[2])
    return tokens.gather(1, indices)


class ClassTokenNorm(nn.LayerNorm):
    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens[:, 0])


class LayerScale(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.ones(dim))


class Block(nn.Module):
    """With `first_only`, only the class token queries and passes the MLP, which gives (batch, 1, dim)."""

    def __init__(self, *, dim: int, heads: int, mlp_dim: int, eps: float, drop_path: float, first_only: bool) -> None:
        super().__init__()
        self.heads, self.first_only = heads, first_only
        self.norm1 = nn.LayerNorm(dim, eps)
        self.query, self.key, self.value, self.projection = (Linear(dim, dim) for _ in range(4))
        self.layer_scale1 = LayerScale(dim)
        self.norm2 = nn.LayerNorm(dim, eps)
        self.fc1, self.fc2 = Linear(dim, mlp_dim), Linear(mlp_dim, dim)
        self.layer_scale2 = LayerScale(dim)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        x, querying = (tokens[:, :1], normed[:, :1]) if self.first_only else (tokens, normed)
        q, k, v = (
            rearrange(each, "b n (h d) -> b h n d", h=self.heads)
            for each in (self.query(querying), self.key(normed), self.value(normed))
        )
        attended = self.projection(rearrange(scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)"))
        x = torch.addcmul(x, self.drop_path(attended), self.layer_scale1.lambda1)
        mixed = self.fc2(F.gelu(self.fc1(self.norm2(x))))
        return torch.addcmul(x, self.drop_path(mixed), self.layer_scale2.lambda1)


_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "class_token": lambda tokens: tokens[:, 0],
    "mean": lambda tokens: tokens[:, 1:].mean(dim=1),
    "max": lambda tokens: tokens[:, 1:].amax(dim=1),
}


def _poolings(features: str, depth: int) -> list[tuple[int, str]]:
    """What follows the last class token in the features: each a block's number, from 1, and one of `_POOLINGS`."""
    if features == "multi_layer":
        wanted = {(depth - 2, "class_token"), (2 * depth // 3, "mean"), (depth - 1, "mean")}
    else:
        blocks = [math.ceil(depth * sixths / 6) for sixths in (3, 4, 5, 6)] if features == "pooled" else []
        wanted = {(number, pooling) for number in blocks for pooling in _POOLINGS} - {(depth, "class_token")}
    return sorted((number, pooling) for number, pooling in wanted if number >= 1)


class DinoV2(nn.Module):
    """Maps images of any size to features of shape (batch, `width`), which begin with the last class token.

    Args:
        architecture: The published config.json.
        features: What else they hold, since earlier blocks and the patches keep detail that the class token has lost.
            `multi_layer` adds the class token from two blocks earlier, and the mean patch after two thirds of the
            blocks and after all but the last. `pooled` has the class token, the mean patch and the patches' maximum,
            after each of four blocks from the middle to the end.
    """

    def __init__(
        self,
        architecture: Mapping[str, Any],
        drop_path: float,
        *,
        patch_dropout: float = 0,
        features: str = "class_token",
    ) -> None:
        super().__init__()
        dim, depth = architecture["hidden_size"], architecture["num_hidden_layers"]
        self.patch_dropout, self._poolings = patch_dropout, _poolings(features, depth)
        self.width: int = dim * (1 + len(self._poolings))
        eps = architecture.get("layer_norm_eps", 1e-6)
        self.embeddings = Embeddings(
            dim=dim, patch_size=architecture["patch_size"], published_size=architecture["image_size"]
        )
        self.blocks = nn.ModuleList(
            Block(
                dim=dim,
                heads=architecture["num_attention_heads"],
                mlp_dim=int(dim * architecture.get("mlp_ratio", 4)),
                eps=eps,
                drop_path=drop_path * (index + 1) / depth,
                first_only=index == depth - 1 and features != "pooled",
            )
            for index in range(depth)
        )
        self.layernorm = ClassTokenNorm(dim, eps)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embeddings(images)
        if self.training and self.patch_dropout:
            tokens = drop_patches(tokens, self.patch_dropout)
        earlier = []
        for number, block in enumerate(self.blocks, start=1):
            tokens = block(tokens)
            poolings = [_POOLINGS[pooling] for after, pooling in self._poolings if after == number]
            if poolings:
                normed = nn.LayerNorm.forward(self.layernorm, tokens)
                earlier += [pool(normed) for pool in poolings]
        return torch.cat([self.layernorm(tokens), *earlier], dim=1)
