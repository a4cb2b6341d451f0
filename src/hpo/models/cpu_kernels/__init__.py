"""Drop-in replacements for torch's layers and functions that run faster, or avoid a fault, on a CPU.

Each falls back to torch on other devices, so the model definitions need no device checks. A replacement made for
speed belongs here only if it speeds up a whole training step, or a whole forward pass, by at least 10% on its own.
"""

from hpo.models.cpu_kernels.convolution import Conv2d
from hpo.models.cpu_kernels.dropout import Dropout
from hpo.models.cpu_kernels.linear import Linear
from hpo.models.cpu_kernels.mixed_precision import residual_dtype, scaled_dot_product_attention

__all__ = ["Conv2d", "Dropout", "Linear", "residual_dtype", "scaled_dot_product_attention"]
