"""Multi-head self-attention, with two exact short cuts. Tokens are (batch, token, dim)."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hpo.models.cpu_kernels.dispatch import uses_cpu_kernels
from hpo.models.dropout import Dropout

_SPLIT_HEADS = "b n (qkv h d) -> qkv b h n d"
_MERGE_HEADS = "b h n d -> b n (h d)"
_MOST_TOKENS_IN_FP32 = 100
"""Beyond this, the fused kernel gains more from never holding all scores than it loses elsewhere."""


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
        rate = self.dropout if self.training else 0.0
        is_plain = may_attend is None and rate == 0 and uses_cpu_kernels(self, tokens)
        if is_plain and first_only:
            mixed = self._for_first_token(tokens)
        elif is_plain and (torch.is_autocast_enabled("cpu") or tokens.shape[1] <= _MOST_TOKENS_IN_FP32):
            mixed = ProductAttention.apply(self.qkv(tokens), self.heads)
        else:
            q, k, v = rearrange(self.qkv(tokens), _SPLIT_HEADS, qkv=3, h=self.heads).unbind()
            if first_only:
                q, may_attend = q[:, :, :1], None if may_attend is None else may_attend[:, :, :1]
            mixed = rearrange(F.scaled_dot_product_attention(q, k, v, may_attend, rate), _MERGE_HEADS)
        output: Tensor = self.projection_dropout(self.projection(mixed))
        return output

    def _for_first_token(self, tokens: Tensor) -> Tensor:
        """One query needs no keys or values: it is taken to the tokens' space, and their mixture is projected."""
        to_q, to_k, to_v = rearrange(self.qkv.weight, "(qkv h d) dim -> qkv h d dim", qkv=3, h=self.heads).unbind()
        q: Tensor = tokens[:, 0] @ to_q.mT
        if self.qkv.bias is not None:  # That of the keys adds the same to each score, which softmax ignores.
            q_bias, _, v_bias = rearrange(self.qkv.bias, "(qkv h d) -> qkv h 1 d", qkv=3, h=self.heads).unbind()
            q = q + q_bias
        probes = rearrange(q * q.shape[-1] ** -0.5 @ to_k, "h b dim -> b dim h")
        weights = _widened((tokens @ probes).mT).softmax(dim=-1).to(tokens.dtype)
        mixed: Tensor = rearrange(weights @ tokens, "b h dim -> h b dim") @ to_v.mT
        return rearrange(mixed if self.qkv.bias is None else mixed + v_bias, "h b d -> b 1 (h d)")


class ProductAttention(torch.autograd.Function):
    """Attention as two matrix products, from packed queries, keys and values to merged heads.

    In bf16 on a CPU, torch's fused kernel trains several times slower than this. The gradient is written
    out because autograd's would spend as long again on copying transposed tensors.
    """

    @staticmethod
    def forward(context: Any, packed: Tensor, heads: int) -> Tensor:
        q, k, v = rearrange(packed, _SPLIT_HEADS, qkv=3, h=heads).contiguous()
        weights = _widened(q @ k.mT).mul_(q.shape[-1] ** -0.5).softmax(dim=-1)
        context.save_for_backward(q, k, v, weights)
        mixed: Tensor = weights.to(v.dtype) @ v
        return rearrange(mixed, _MERGE_HEADS)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        q, k, v, weights = context.saved_tensors
        upstream = rearrange(upstream, "b n (h d) -> b h n d", h=q.shape[1]).contiguous()
        scores = torch._softmax_backward_data((upstream @ v.mT).to(weights.dtype), weights, -1, weights.dtype)
        scores = scores.mul_(q.shape[-1] ** -0.5).to(q.dtype)
        gradients = q.new_empty(3, *q.shape)
        torch.matmul(scores, k, out=gradients[0])
        torch.matmul(scores.mT, q, out=gradients[1])
        torch.matmul(weights.to(v.dtype).mT, upstream, out=gradients[2])
        return rearrange(gradients, "qkv b h n d -> b n (qkv h d)"), None


def _widened(scores: Tensor) -> Tensor:
    """Softmax is faster in fp32 than in 16 bits, conversions included."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
