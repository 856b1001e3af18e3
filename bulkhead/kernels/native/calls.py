"""What a call from tensors to C needs."""

import ctypes
import functools

import torch
from torch import Tensor

from bulkhead.kernels.native import library


@functools.cache
def kernels_in(dtype: torch.dtype | None) -> ctypes.CDLL:
    """None gives those that do not depend on the served type."""
    return library.load(str(dtype).removeprefix("torch.") if dtype else None)


def address(tensor: Tensor | None, dtype: torch.dtype = torch.int32) -> int | None:
    """C sees no more than this, so its assumptions are checked here."""
    if tensor is None:
        return None
    assert tensor.dtype is dtype and tensor.is_contiguous()
    return tensor.data_ptr()
