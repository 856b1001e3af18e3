"""Allocations that outlive the process that made them.

A region is a file descriptor, which the supervisor holds, and a mapping of it in this process.
Mappings last as long as the process does.
"""

import ctypes
import mmap
import os
from typing import TYPE_CHECKING, Protocol, Self

import torch
from torch import Tensor

from bulkhead.memfd import memfd_create
from bulkhead.messages.config import ExecutorConfig

if TYPE_CHECKING:
    from bulkhead.gpu.memory.cuda_region import CudaRegion

_libc = ctypes.CDLL(None, use_errno=True)


class Region(Protocol):
    descriptor: int
    data: Tensor
    """The whole region, as uint8."""

    def protect(self, *, writable: bool) -> None:
        """A write to a read-only region is a fault, enforced by the hardware."""


class HostRegion:
    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self.data = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        self.protect(writable=False)

    @classmethod
    def create(cls, name: str, size: int) -> Self:
        descriptor = memfd_create(f"bulkhead-{name}")
        os.ftruncate(descriptor, size)
        return cls(descriptor, size)

    def protect(self, *, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address, size = ctypes.c_void_p(self.data.data_ptr()), ctypes.c_size_t(len(self.data))
        if _libc.mprotect(address, size, access):
            raise OSError(ctypes.get_errno(), "mprotect failed")


class PrivateRegion:
    """Stands in on a device that cannot share or protect memory. Its descriptor holds nothing."""

    def __init__(self, device: str, size: int) -> None:
        self.descriptor = memfd_create("bulkhead-nothing")
        self.data = torch.zeros(size, dtype=torch.uint8, device=device)

    def protect(self, *, writable: bool) -> None:
        pass


def create_region(executor: ExecutorConfig, name: str, size: int) -> Region:
    """Makes a region and maps it, read-only."""
    if not executor.holds_memory:
        return PrivateRegion(executor.device, size)
    return _shared_type(executor).create(name, size)


def map_region(executor: ExecutorConfig, descriptor: int, size: int) -> Region:
    """Maps a region that another process made, read-only."""
    return _shared_type(executor)(descriptor, size)


def _shared_type(executor: ExecutorConfig) -> "type[HostRegion | CudaRegion]":
    if executor.device == "cpu":
        return HostRegion
    from bulkhead.gpu.memory.cuda_region import CudaRegion

    return CudaRegion
