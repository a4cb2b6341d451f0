"""The transformer block. Tokens are (batch, token, dim)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.models.dropout import Dropout, DropPath, dropout


def layer_norm(dim: int) -> nn.LayerNorm:
    return nn.LayerNorm(dim, eps=1e-6)


def attend(q: Tensor, k: Tensor, v: Tensor, may_attend: Tensor | None, rate: float) -> Tensor:
    """Scaled dot-product attention on (batch, head, token, dim_head)."""
    if q.device.type != "cpu" or q.dtype != torch.bfloat16 or may_attend is not None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=may_attend, dropout_p=rate)
    # The fused CPU kernel trains several times slower in bf16 than two plain products.
    weights = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(dim=-1)
    return dropout(weights, rate) @ v


class Attention(nn.Module):
    def __init__(
        self, *, dim: int, heads: int, dim_head: int, qkv_bias: bool, dropout: float, projection_dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * heads * dim_head, bias=qkv_bias)
        self.projection = nn.Linear(heads * dim_head, dim)
        self.projection_dropout = Dropout(projection_dropout)

    def forward(self, tokens: Tensor, may_attend: Tensor | None, first_only: bool) -> Tensor:
        q, k, v = rearrange(self.qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads).unbind()
        if first_only:
            q = q[:, :, :1]
            may_attend = None if may_attend is None else may_attend[:, :, :1]
        mixed = attend(q, k, v, may_attend, self.dropout if self.training else 0.0)
        output: Tensor = self.projection_dropout(self.projection(rearrange(mixed, "b h n d -> b n (h d)")))
        return output


class Block(nn.Module):
    """Attention, then an MLP, each with a residual path and a LayerNorm of its own."""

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
        """With `first_only`, computes just the first token's output, which is exact and much cheaper."""
        x: Tensor = tokens[:, :1] if first_only else tokens
        if self.pre_norm:
            x = x + self.drop_path(self.attention(self.attention_norm(tokens), may_attend, first_only))
            x = x + self.drop_path(self.mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + self.drop_path(self.attention(tokens, may_attend, first_only)))
            x = self.mlp_norm(x + self.drop_path(self.mlp(x)))
        return x


class Encoder(nn.Module):
    def __init__(self, blocks: list[Block], *, first_only: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.first_only = first_only

    def forward(self, tokens: Tensor, may_attend: Tensor | None = None) -> Tensor:
        """`may_attend` is (batch, 1 or query, key)."""
        if may_attend is not None:
            may_attend = rearrange(may_attend, "b q k -> b 1 q k")
        for block in self.blocks:
            tokens = block(tokens, may_attend, self.first_only and block is self.blocks[-1])
        return tokens
