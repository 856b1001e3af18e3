"""Settings that torch and the kernel compilers read only from the environment, on import."""

import math
import os
import sysconfig
from pathlib import Path

from bulkhead.kernels.cpu.library import CACHE_VARIABLE
from bulkhead.messages.config import ExecutorConfig


def executor_environment(executor: ExecutorConfig, state_dir: str) -> dict[str, str]:
    """The user's environment, with Bulkhead's defaults for what it does not set."""
    kernels = Path(state_dir, "kernels")
    return {
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        # The kernels were tuned with it. Triton 3.9 warns if it is unset, and 3.10 turns it off.
        "TRITON_DEFAULT_FP_FUSION": "1",
        "FLASHINFER_WORKSPACE_BASE": str(kernels / "flashinfer"),
        CACHE_VARIABLE: str(kernels / "native"),
        # Steps of ever-changing size would otherwise fragment memory far past the measured peak.
        # Like held memory, it needs virtual memory management.
        "PYTORCH_ALLOC_CONF": f"expandable_segments:{executor.holds_memory}",
        # Otherwise a library that asks whether there is a GPU initialises CUDA in the fork server.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # transformers imports pyarrow if it is installed, which would start a thread there.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        # OpenMP threads spin just long enough to span the Python between two kernels.
        "GOMP_SPINCOUNT": "10000",
        **_threads_within_quota(),
        **os.environ,
        # FlashInfer runs ninja by name, and the environment that has it may not be activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
    }


def _threads_within_quota() -> dict[str, str]:
    """Limits torch, which counts the machine's cores however few a container may use."""
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such group, or "max"
        return {}
    return {"OMP_NUM_THREADS": str(min(math.ceil(quota / period), len(os.sched_getaffinity(0))))}
