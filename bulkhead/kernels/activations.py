"""Activations in FP8, for products in which both sides have 8 bits.

Scales come from the values themselves, and no scale spans two tokens. So a token's rounding never
depends on the values of another.
"""

from typing import Self, TypeAlias

import attrs
import torch
from torch import Tensor

from bulkhead.kernels.matrices import FP8

WEIGHT_ONLY_TOKENS = 1
"""Up to so many tokens, FP8 activations are no faster. `benchmarks/fp8.py` prints the crossover."""

WEIGHT_ONLY_PAIRS = 8
"""The same for experts, in the tokens that one gets on average."""

SMALLEST_PEAK = 1e-12
"""Gives a group of zeros a scale."""

PADDING = 16
"""cuBLAS needs each group's scales to start on a multiple of 16 bytes, and Triton compiles a kernel
anew unless a stride is always a multiple of 16."""


@attrs.frozen(eq=False)
class Fp8Activations:
    """Stands for [tokens, width] in `dtype`. The rows past `tokens` hold anything.

    values  [padded tokens, width] in float8_e4m3fn
    scales  [groups, padded tokens] in float32, which multiply the values. A group is a whole token
            or 128 of its values, as in the matrix that they will meet
    """

    values: Tensor
    scales: Tensor
    tokens: int
    dtype: torch.dtype

    @classmethod
    def empty(
        cls, tokens: int, width: int, group: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        padded = tokens + -tokens % PADDING
        values = torch.empty(padded, width, dtype=FP8, device=device)
        scales = torch.empty(-(-width // group), padded, dtype=torch.float32, device=device)
        return cls(values, scales, tokens, dtype)

    def __len__(self) -> int:
        return self.tokens


Activations: TypeAlias = Tensor | Fp8Activations
