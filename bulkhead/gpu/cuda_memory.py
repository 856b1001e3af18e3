"""A `Region` in GPU memory, through CUDA's virtual memory API."""

from types import SimpleNamespace
from typing import Any, Self

import torch
from cuda.bindings import driver

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class CudaRegion:
    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self._size = _whole_granules(size)
        handle = _checked(driver.cuMemImportFromShareableHandle(descriptor, _DESCRIPTOR))
        self._address = _checked(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        _checked(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))
        self.protect(writable=False)
        array = {"data": (int(self._address), False), "shape": (size,), "typestr": "|u1"}
        self.data = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=array | {"version": 2}), device="cuda"
        )

    @classmethod
    def create(cls, name: str, size: int) -> Self:
        handle = _checked(driver.cuMemCreate(_whole_granules(size), _properties(), 0))
        descriptor = int(_checked(driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0)))
        region = cls(descriptor, size)
        _checked(driver.cuMemRelease(handle))
        return region

    def protect(self, *, writable: bool) -> None:
        torch.cuda.synchronize()  # queued kernels keep the access they were launched with
        flags = driver.CUmemAccess_flags
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = torch.cuda.current_device()
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            if writable
            else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        _checked(driver.cuMemSetAccess(self._address, self._size, [access], 1))


def _properties() -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = torch.cuda.current_device()
    properties.requestedHandleTypes = _DESCRIPTOR
    return properties


def _whole_granules(size: int) -> int:
    option = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    granule = int(_checked(driver.cuMemGetAllocationGranularity(_properties(), option)))
    return -(-size // granule) * granule


def _checked(reply: tuple[Any, ...]) -> Any:
    """The bindings return (status, value)."""
    if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory for a held allocation")
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error: {reply[0].name}")
    return reply[-1]
