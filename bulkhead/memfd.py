"""Anonymous files in memory, which processes share by descriptor."""

import ctypes
import os

MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Calls libc, since a Python built for an old glibc, such as conda's, has no wrapper for it."""
    descriptor: int = _libc.memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
