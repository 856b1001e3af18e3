"""The host tier's memory: slots for pages and snapshots, which executors and storage map.

With a GPU, the memory is a pinned allocation of the driver's. A `memfd` that each executor
registered would be as fast to copy from, but a killed executor would take 40 ms per GiB to
unregister it, and its successor would have to wait for that. So that is only the fallback, for
where the driver refuses: its allocation needs NUMA calls that Docker forbids by default.
"""

import ctypes
import logging
import mmap
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bulkhead.memfd import memfd_create
from bulkhead.messages.cache_spec import PageLayout
from bulkhead.messages.config import DeviceConfig, StartError

log = logging.getLogger(__name__)

_registered: list[mmap.mmap] = []
"""Mappings that the GPU copies from, which last as long as the process."""


def create(config: DeviceConfig, slots: int) -> int:
    """Allocates the host tier, and returns its descriptor."""
    size = PageLayout.of(config).host_bytes(slots)
    if config.executor.device == "cuda":
        from bulkhead.gpu.memory import vmm

        try:
            return vmm.allocate(vmm.Location.host_near(config.gpu_id), size)
        except (MemoryError, RuntimeError) as error:
            log.warning(
                "the driver refuses to allocate the host tier (%s), so each executor pins it anew, "
                "which slows takeovers. In a container, add the capability SYS_NICE",
                error,
            )
    descriptor = memfd_create("bulkhead-host-tier")
    os.ftruncate(descriptor, size)
    return descriptor


def _is_memfd(descriptor: int) -> bool:
    return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:bulkhead")


class HostSlots(NamedTuple):
    """Each kind of slot, as [slots, bytes]."""

    pages: NDArray[np.uint8]
    snapshots: NDArray[np.uint8]

    def slot(self, number: int) -> NDArray[np.uint8]:
        first = len(self.pages)
        return np.asarray(self.pages[number] if number < first else self.snapshots[number - first])


def map_for_cpu(config: DeviceConfig, descriptor: int, slots: int) -> HostSlots:
    """Maps a host tier that has so many slots for pages."""
    layout = PageLayout.of(config)
    memory = np.frombuffer(_map(config, descriptor, layout.host_bytes(slots)), np.uint8)
    pages, snapshots = np.split(memory, [slots * layout.page_bytes])
    shape = layout.host_snapshots(slots), layout.snapshot_bytes
    return HostSlots(pages.reshape(slots, -1), snapshots.reshape(shape))


def _map(config: DeviceConfig, descriptor: int, size: int) -> memoryview:
    if config.executor.device == "cpu" or _is_memfd(descriptor):
        return memoryview(mmap.mmap(descriptor, size))
    from bulkhead.gpu.memory import vmm

    mapping = vmm.Mapping(descriptor, host := vmm.Location.host_near(config.gpu_id), size)
    mapping.set_access(host, writable=True)
    return memoryview((ctypes.c_uint8 * size).from_address(mapping.address))


def map_for_gpu(config: DeviceConfig, descriptor: int, slots: int) -> int:
    """Returns the address. Even a standby may write, since each page is checked when read."""
    from bulkhead.gpu.memory import vmm

    gpu_id, size = config.gpu_id, PageLayout.of(config).host_bytes(slots)
    if _is_memfd(descriptor):
        _registered.append(memory := mmap.mmap(descriptor, size))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        try:
            vmm.pin(address, size)
        except (MemoryError, RuntimeError) as error:
            raise StartError(
                f"the host tier cannot be pinned ({error}). Choose a smaller --hicache-size"
            ) from error
        return address
    mapping = vmm.Mapping(descriptor, vmm.Location.host_near(gpu_id), size)
    mapping.set_access(vmm.Location.device(gpu_id), writable=True)
    return mapping.address
