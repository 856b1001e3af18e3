"""Compiles many Triton kernels at once. A launch would wait for its own, one after another."""

import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from tqdm import tqdm
from triton.runtime.cache import triton_key

from bulkhead.kernels import triton_ops


def hash_kernels() -> None:
    """Computes the parts of Triton's cache keys that no launch changes, always in one order.

    In Triton 3.6, a kernel's hash depends on which of the functions that it calls were hashed
    before it. A process that launched kernels in another order would compile some again.
    """
    triton_key()
    for found in pkgutil.walk_packages(triton_ops.__path__, f"{triton_ops.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, triton.JITFunction):
                hash(value)


class _Compilers(ThreadPoolExecutor):
    def __init__(self, progress: "tqdm[Any]", enter: Callable[[], None]) -> None:
        super().__init__(len(os.sched_getaffinity(0)), initializer=enter)
        self._progress = progress
        self.kernels: list[Future[Any]] = []

    def submit(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.kernels.append(future := super().submit(build, *args, **kwargs))
        self._progress.total = len(self.kernels)
        future.add_done_callback(lambda _: self._progress.update())
        return future


class Zeroed(TorchFunctionMode):
    """Zeroes new tensors, since the output of a skipped kernel may be used as an index."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        unwritten = func in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return result.zero_() if unwritten else result


@contextmanager
def compiling_ahead(enter: Callable[[], None]) -> Iterator[list[Future[Any]]]:
    """In this context, a launch only starts its kernel's compilation. The exit waits for all.

    `enter` selects the device on each compiler's thread, since a kernel's source may ask about it.
    """
    launch = triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return launch(kernel, *args, **kwargs | {"warmup": True})

    triton.JITFunction.run = compile_only
    try:
        with (
            tqdm(desc="Compiling kernels", total=0, unit="kernel") as progress,
            _Compilers(progress, enter) as compilers,
            triton.AsyncCompileMode(compilers),
            Zeroed(),
        ):
            yield compilers.kernels
    finally:
        triton.JITFunction.run = launch
