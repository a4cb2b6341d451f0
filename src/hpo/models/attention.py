"""Multi-head self-attention. Tokens are (batch, token, dim)."""

from einops import rearrange
from torch import Tensor, nn

from hpo.models.cpu_kernels.mixed_precision import scaled_dot_product_attention
from hpo.models.dropout import Dropout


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

    def forward(self, tokens: Tensor, may_attend: Tensor | None = None, first_only: bool = False) -> Tensor:
        """With `first_only`, computes the first token's output alone."""
        q, k, v = rearrange(self.qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads).unbind()
        if first_only:
            q = q[:, :, :1]
            may_attend = None if may_attend is None else may_attend[:, :, :1]
        attended = scaled_dot_product_attention(q, k, v, may_attend, self.dropout if self.training else 0.0)
        output: Tensor = self.projection_dropout(self.projection(rearrange(attended, "b h n d -> b n (h d)")))
        return output
