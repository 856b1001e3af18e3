"""What this machine offers, found without importing torch and without making a CUDA context."""

import ctypes
import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path

import attrs

_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


@attrs.frozen
class Gpu:
    memory_bytes: int
    capability: tuple[int, int]
    driver_cuda_version: int
    """The newest major version of CUDA that its driver runs."""


def find_gpus() -> list[Gpu]:
    """In CUDA's order, with `CUDA_VISIBLE_DEVICES` applied."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(driver, ordinal) for ordinal in range(count.value)]


def _describe(driver: ctypes.CDLL, ordinal: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return Gpu(memory.value, (major.value, minor.value), version.value // 1000)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def torch_cuda_version() -> int | None:
    """The major version of CUDA that torch was built for, if it was."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    build = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"""^cuda\b[^=]*= *['"](\d+)""", build, re.MULTILINE)
    return int(found[1]) if found else None


def can_build_extensions() -> bool:
    """Triton compiles a small C module for each kernel that it launches."""
    compilers = os.environ.get("CC", "cc"), "gcc", "clang"
    header = Path(sysconfig.get_path("include"), "Python.h")
    return any(map(shutil.which, compilers)) and header.exists()


def has_nvcc() -> bool:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return any(map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]))
