import torch
from torch import Tensor

from bulkhead.kernels.native.calls import address, kernels_in


def checksum(words: Tensor, slots: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    planes, _, width = words.shape
    out = torch.empty_like(tokens)
    assert not planes or words[0].is_contiguous()
    kernels_in(None).checksum(
        address(out), words.data_ptr(), address(slots, torch.int64), address(tokens),
        address(positions), slots.numel(), planes, words.stride(0), width,
    )  # fmt: skip
    return out
