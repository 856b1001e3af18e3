"""Settings that torch, Triton and FlashInfer take only from the environment, as they load."""

import os
from pathlib import Path


def executor_environment(state_dir: str) -> dict[str, str]:
    """Ours, under whatever the user has set."""
    kernels = Path(state_dir, "kernels")
    return {
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(kernels / "flashinfer"),
        # Steps of ever-changing size would otherwise fragment memory far past the measured peak.
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        # Threads that spin for a sibling without a core make a busy host ten times slower.
        "OMP_WAIT_POLICY": "PASSIVE",
        **os.environ,
    }
