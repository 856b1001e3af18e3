"""Chooses the device, the dtype and the attention backend, or says why a choice cannot work.

The machine is inspected without importing torch and without making a CUDA context.
"""

import ctypes
import importlib.util
import logging
import os
import re
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Literal

import attrs
from msgspec.structs import replace

from bulkhead.kernels import support
from bulkhead.kernels.cpu import library as native
from bulkhead.messages.config import (
    AttentionBackendName,
    Config,
    DeviceConfig,
    DType,
    Fp8ActivationsMode,
    Limits,
    StartError,
)
from bulkhead.messages.model import ModelSpec

log = logging.getLogger(__name__)

_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_VMM_SUPPORTED, _DESCRIPTORS_SUPPORTED, _MPS_ENABLED = 102, 103, 133
"""Values of `CUdevice_attribute`."""
_EXCLUSIVE_PROCESS = 3

_NO_DEVICE = 100
_ADVICE = {
    34: "libcuda.so.1 is the CUDA toolkit's stub, so check LD_LIBRARY_PATH",
    802: "start nvidia-fabricmanager, or wait until it is up",
    803: "libcuda and the kernel module differ in version, so reboot if the driver was upgraded",
    804: "this GPU cannot use cuda-compat's libcuda, so remove that or upgrade the driver",
}
"""What to do about the usual failures of `cuInit`, by `CUresult`."""


@attrs.frozen
class Gpu:
    memory_bytes: int
    capability: tuple[int, int]
    driver_cuda_version: int
    """The newest major version of CUDA that the driver runs."""
    exclusive: bool = False
    mps: bool = False
    exports_memory: bool = True
    """It has virtual memory management, and can give an allocation a file descriptor."""


class DriverError(Exception):
    """The NVIDIA driver is installed, and a call to it has failed."""


def find_gpus() -> list[Gpu]:
    """Lists the GPUs in CUDA's order, with `CUDA_VISIBLE_DEVICES` applied.

    Raises `DriverError` if the driver fails for any reason but that there is no GPU.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    _check(driver, "cuInit", status)
    count = _query(driver, "cuDeviceGetCount")
    return [_describe(driver, ordinal) for ordinal in range(count)]


def _describe(driver: ctypes.CDLL, ordinal: int) -> Gpu:
    device = _query(driver, "cuDeviceGet", ordinal)
    memory = _query(driver, "cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)

    def attribute(number: int) -> int:
        return _query(driver, "cuDeviceGetAttribute", number, device)

    mps = False
    with suppress(DriverError):  # drivers before CUDA 12.3 cannot say
        mps = bool(attribute(_MPS_ENABLED))
    return Gpu(
        memory,
        (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        _query(driver, "cuDriverGetVersion") // 1000,
        exclusive=attribute(_COMPUTE_MODE) == _EXCLUSIVE_PROCESS,
        mps=mps,
        exports_memory=bool(attribute(_VMM_SUPPORTED) and attribute(_DESCRIPTORS_SUPPORTED)),
    )


def _query(
    driver: ctypes.CDLL,
    function: str,
    *arguments: int,
    kind: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int,
) -> int:
    """Calls a driver function that writes its result through its first parameter."""
    result = kind()
    _check(driver, function, getattr(driver, function)(ctypes.pointer(result), *arguments))
    return result.value


def _check(driver: ctypes.CDLL, function: str, status: int) -> None:
    if status == 0:
        return
    text = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.pointer(text))
    meaning = f" ({text.value.decode()})" if text.value else ""
    advice = _ADVICE.get(status, "check nvidia-smi and the kernel log")
    raise DriverError(f"the NVIDIA driver's {function} failed with {status}{meaning}; {advice}")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def torch_cuda_version() -> int | None:
    """Returns the major version of CUDA that torch was built for, or None for a CPU build."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    build = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"""^cuda\b[^=]*= *['"](\d+)""", build, re.MULTILINE)
    return int(found[1]) if found else None


def can_build_extensions() -> bool:
    """Whether Triton can compile the small C module that launches each kernel."""
    compilers = os.environ.get("CC", "cc"), "gcc", "clang"
    header = Path(sysconfig.get_path("include"), "Python.h")
    return any(map(shutil.which, compilers)) and header.exists()


def has_nvcc() -> bool:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return any(map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]))


AskedBackend = AttentionBackendName | Literal["auto", "fa3", "flashmla"]

AMPERE = (8, 0)
"""The first compute capability with bfloat16."""


def choose_gpu(device: Literal["auto", "cuda", "cpu"], gpu_id: int) -> Gpu | None:
    """Returns the GPU to serve on, or None for the CPU.

    With "auto", a GPU that should work and does not stops the start: a server that came up on the
    CPU instead would report ready and stay there.
    """
    if device == "cpu":
        return None
    try:
        gpus = find_gpus()
    except DriverError as error:
        obstacle = str(error)
    else:
        if not gpus:
            if device == "cuda":
                raise StartError("--device cuda: no NVIDIA GPU is visible")
            log.info("serving on the CPU: no NVIDIA GPU is visible")
            return None
        if gpu_id >= len(gpus):
            raise StartError(f"--base-gpu-id {gpu_id}: the last visible GPU is {len(gpus) - 1}")
        if not (obstacle := _gpu_obstacle(gpus[gpu_id])):
            return gpus[gpu_id]
    if device == "cuda":
        raise StartError(f"--device cuda: {obstacle}")
    if torch_cuda_version() is not None:
        raise StartError(f"the GPU cannot be used: {obstacle}. --device cpu serves without it")
    log.warning("serving on the CPU: the installed torch is not a CUDA build")
    return None


def check_gpu_count(config: DeviceConfig) -> None:
    ranks, first = config.parallelism.node_ranks, config.executor.gpu_id
    last, visible = first + (ranks - 1) * config.parallelism.gpu_step, len(find_gpus())
    if last >= visible:
        raise StartError(
            f"this node's {ranks} ranks need GPUs {first} to {last}, and the last visible GPU is "
            f"{visible - 1}"
        )


def with_best_recovery(config: Config) -> Config:
    """Gives up the standbys, and then held memory too, if this node's GPUs cannot have them."""
    layout, first = config.parallelism, config.executor.gpu_id
    gpus = find_gpus()[first : first + (layout.node_ranks - 1) * layout.gpu_step + 1]
    gpus = gpus[:: layout.gpu_step or 1]
    alone = replace(config, supervisor=replace(config.supervisor, standbys=0))
    if not all(gpu.exports_memory for gpu in gpus):
        log.warning(
            "using no standby: the GPU lacks virtual memory management, so no memory outlives an "
            "executor. After a fault, a new one loads the weights and recomputes the KV"
        )
        return replace(alone, executor=replace(config.executor, holds_memory=False))
    if any(gpu.mps for gpu in gpus):
        obstacle = "under MPS, a fault ends every process on the GPU"
    elif any(gpu.exclusive for gpu in gpus):
        obstacle = "the GPU's compute mode is EXCLUSIVE_PROCESS (see nvidia-smi --compute-mode)"
    else:
        return config
    if config.supervisor.standbys:
        log.warning(
            "using no standby: %s. After a fault, a new executor starts on the held memory",
            obstacle,
        )
    return alone


def _gpu_obstacle(gpu: Gpu) -> str:
    """Says why the GPU cannot be used, or returns "" if it can."""
    if (built_for := torch_cuda_version()) is None:
        return "the installed torch is not a CUDA build"
    if built_for > (newest := gpu.driver_cuda_version):
        return f"torch is built for CUDA {built_for}, and the driver runs only CUDA {newest}"
    if not can_build_extensions():
        return "Triton needs a C compiler and Python.h (on Debian, gcc and python3-dev)"
    return ""


def choose_dtype(asked: DType | Literal["auto"], saved: DType, gpu: Gpu | None) -> DType:
    dtype = saved if asked == "auto" else asked
    if gpu is None:
        return dtype
    if asked == "auto" and dtype == "float32":
        dtype = "bfloat16"
    if dtype == "bfloat16" and gpu.capability < AMPERE:
        if asked != "auto":
            raise StartError("--dtype bfloat16 needs a GPU of compute capability 8; use float16")
        log.warning("using float16: this GPU has no bfloat16")
        return "float16"
    return dtype


def choose_backend(
    asked: AskedBackend,
    gpu: Gpu | None,
    dtype: DType,
    model: ModelSpec,
    limits: Limits,
    *,
    fp8_kv: bool,
) -> AttentionBackendName:
    if gpu is None:
        return _choose_cpu_backend(asked, dtype)
    if asked == "native":
        raise StartError("--attention-backend native is the CPU's; add --device cpu")
    if fp8_kv and gpu.capability < support.FP8_CAPABILITY:
        raise StartError(
            "an FP8 KV cache needs compute capability {}.{}, and this GPU has {}.{}".format(
                *support.FP8_CAPABILITY, *gpu.capability
            )
        )
    if asked == "torch":
        return "torch"
    attention = support.AttentionConfig(
        head_shapes=model.head_shapes,
        limits=limits,
        dtype=dtype,
        fp8_kv=fp8_kv,
        capability=gpu.capability,
    )
    if obstacle := support.TRITON.obstacle(attention):  # the flashinfer backend runs it too
        if asked != "auto":
            raise StartError(f"--attention-backend {asked}: the Triton kernel {obstacle}")
        log.warning("using the torch attention backend: the Triton kernel %s", obstacle)
        return "torch"
    if asked == "triton":
        return "triton"
    if obstacle := _flashinfer_obstacle(asked, attention):
        if asked != "auto":
            raise StartError(f"--attention-backend {asked}: {obstacle}")
        log.warning("using the triton attention backend: %s", obstacle)
        return "triton"
    log.info("attention: %s", support.describe(attention, model.attention_kinds))
    return "flashinfer"


def _choose_cpu_backend(asked: AskedBackend, dtype: DType) -> AttentionBackendName:
    if asked == "torch":
        return "torch"
    if asked not in ("auto", "native"):
        raise StartError(f"--attention-backend {asked} needs a GPU; the CPU runs native or torch")
    if dtype not in native.TYPE_FLAGS:
        obstacle = f"need {' or '.join(native.TYPE_FLAGS)}"
    elif not native.has_compiler():
        obstacle = f"need GCC, and {native.compiler()[0]} was not found"
    else:
        return "native"
    if asked == "native":
        raise StartError(f"--attention-backend native: its kernels {obstacle}")
    log.warning("using the torch backend, which is slower: the native kernels %s", obstacle)
    return "torch"


def _flashinfer_obstacle(asked: AskedBackend, attention: support.AttentionConfig) -> str | None:
    name, kernel = "FlashInfer", support.FLASHINFER
    if asked == "flashmla":
        name, kernel = "FlashInfer's MLA", support.MLA
    elif asked == "fa3":
        name = "FlashInfer's FA3"
        latent = any(heads.latent for heads in attention.head_shapes)
        kernel = support.EXPANDED_FA3 if latent else support.FA3
    if obstacle := kernel.obstacle(attention):
        return f"{name} {obstacle}"
    if not is_installed("flashinfer"):
        return "FlashInfer is not installed (it comes with bulkhead-serve[cuda])"
    if not (has_nvcc() or is_installed("flashinfer_jit_cache")):
        return "FlashInfer needs nvcc or the flashinfer-jit-cache package, and neither was found"
    return None


def check_quantized_weights(gpu: Gpu | None) -> None:
    if gpu and gpu.capability < AMPERE:
        raise StartError("quantised weights need a GPU of compute capability 8, or a CPU")


def choose_fp8_activations(
    asked: Fp8ActivationsMode | Literal["auto"], gpu: Gpu | None, dtype: DType, *, fp8_weights: bool
) -> Fp8ActivationsMode:
    if asked == "auto":
        # From Blackwell on, torch has no product for blocks, and cuBLAS in 16 bits is hard to beat.
        faster = gpu and support.FP8_CAPABILITY <= gpu.capability < (10, 0) and dtype != "float32"
        return "where-faster" if faster and fp8_weights else "never"
    if asked == "never":
        return asked
    if not fp8_weights:
        raise StartError(
            f"--fp8-activations {asked} needs FP8 weights: an FP8 checkpoint, or --quantization fp8"
        )
    if gpu and gpu.capability < support.FP8_CAPABILITY:
        raise StartError(
            "--fp8-activations {} needs compute capability {}.{}, and this GPU has {}.{}".format(
                asked, *support.FP8_CAPABILITY, *gpu.capability
            )
        )
    return asked


def default_prefill_tokens(gpu: Gpu | None) -> int:
    if gpu is None:
        return 512
    gib = gpu.memory_bytes / 2**30
    return 8192 if gib >= 60 else 4096 if gib >= 20 else 2048
