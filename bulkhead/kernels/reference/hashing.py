"""32-bit hashing on int32 tensors, whose multiplication wraps."""

from torch import Tensor

GOLDEN = 0x9E3779B1 - 2**32
"""2**32 over the golden ratio: multiplying by it spreads consecutive integers apart."""


def scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer: a bijection in which each bit in reaches every bit out."""
    # The masks make the arithmetic shifts logical.
    bits = bits ^ (bits >> 16).bitwise_and_(0xFFFF)
    bits *= 0x85EBCA6B - 2**32
    bits ^= (bits >> 13).bitwise_and_(0x7FFFF)
    bits *= 0xC2B2AE35 - 2**32
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    return bits
