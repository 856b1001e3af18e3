"""Compiles kernels ahead in a child process, on all cores. A warm-up compiles them one by one."""

import hashlib
import logging
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

import bulkhead
from bulkhead.actors.executor.environment import executor_environment
from bulkhead.messages.config import Config, DeviceConfig

log = logging.getLogger(__name__)

PRECOMPILE = (sys.executable, "-P", "-m", "bulkhead.gpu.runner.precompile")


def compile_every_rank(config: Config) -> int:
    """Returns the child's exit status."""
    ranks = [*map(config.device.alone, range(config.parallelism.ranks))]
    return _compile(ranks, executor_environment(config.executor, config.supervisor.state_dir))


def compile_on_first_start(config: Config) -> None:
    """Compiles this rank's kernels, unless that has been tried for its model before.

    A failure is only logged: the warm-up meets the same problem, and reports it.
    """
    env = executor_environment(config.executor, config.supervisor.state_dir)
    if config.executor.device != "cuda" or _marker(config, env).exists():
        return
    log.info(
        "compiling kernels, as a model's first start does once%s",
        "; FlashInfer's may take minutes" * (config.executor.attention_backend == "flashinfer"),
    )
    if config.parallelism.place(config.replica, config.rank)[1]:  # a node has one terminal
        env["TQDM_DISABLE"] = "1"
    if status := _compile([config.device], env):
        log.warning("compiling ahead ended with status %d, so the warm-up does the rest", status)


def _compile(ranks: list[DeviceConfig], env: dict[str, str]) -> int:
    status = subprocess.run(PRECOMPILE, input=msgspec.json.encode(ranks), env=env).returncode
    with suppress(OSError):  # Triton reports a cache that it cannot write
        for marker in (_marker(rank, env) for rank in ranks if rank.executor.device == "cuda"):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return status


def _marker(rank: DeviceConfig, env: dict[str, str]) -> Path:
    """Its name leaves out whatever a fallback or a reload changes, so that no recovery waits."""
    executor, model = rank.executor, replace(rank.model, folder="")
    settings = executor.dtype, executor.fp8_weights, executor.deterministic
    key = bulkhead.__version__, version("torch"), model, rank.shard, settings
    digest = hashlib.sha256(msgspec.msgpack.encode(key)).hexdigest()
    return Path(env["TRITON_CACHE_DIR"], f"bulkhead-{digest[:16]}")
