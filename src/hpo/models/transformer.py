"""The transformer block. Tokens are (batch, token, dim)."""

from typing import cast

from einops import rearrange
from torch import Tensor, nn

from hpo.models.attention import Attention
from hpo.models.dropout import Dropout, DropPath


def layer_norm(dim: int) -> nn.LayerNorm:
    return nn.LayerNorm(dim, eps=1e-6)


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
        x = tokens[:, :1] if first_only else tokens
        if self.pre_norm:
            x = x + self.drop_path(self.attention(self.attention_norm(tokens), may_attend, first_only))
            x = x + self.drop_path(self.mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + self.drop_path(self.attention(tokens, may_attend, first_only)))
            x = self.mlp_norm(x + self.drop_path(self.mlp(x)))
        return cast(Tensor, x)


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
