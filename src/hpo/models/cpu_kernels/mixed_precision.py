"""Transformer operations that are done differently under CPU autocast, where torch's usual way is slow."""

import torch
import torch.nn.functional as F
from torch import Tensor


def scaled_dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """A drop-in for `F.scaled_dot_product_attention`.

    In bf16 on a CPU, torch's fused kernel trains several times slower than two plain matrix products. The products
    are therefore used under CPU autocast, unless there is a mask or dropout.
    """
    is_cpu_autocast = q.is_cpu and torch.is_autocast_enabled("cpu")
    if not is_cpu_autocast or attn_mask is not None or dropout_p > 0:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p)
    scores: Tensor = q @ k.mT
    # Softmax is faster in fp32 than in 16 bits, even counting the conversions.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    weights: Tensor = (scores * q.shape[-1] ** -0.5).softmax(dim=-1)
    return weights.to(v.dtype) @ v


def residual_dtype(activations: Tensor, parameter_dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a transformer carries its tokens from block to block.

    Under autocast that is usually the parameters' fp32. On a CPU the tokens stay in the activations' 16 bits,
    because converting them at every layer takes a sixth of a training step.
    """
    return activations.dtype if activations.is_cpu else parameter_dtype
