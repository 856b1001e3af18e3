"""A Triton driver that names a GPU to compile for, and cannot launch."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def compile_for(capability):
    """`capability` returns a number such as 90, and is asked on each compiler's thread."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability(), 32),
    )
    triton.runtime.driver.set_active(driver)
