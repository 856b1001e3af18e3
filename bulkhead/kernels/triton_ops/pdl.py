"""Lets a kernel start while those before it finish: Hopper's programmatic dependent launch.

A decode step is hundreds of kernels of a few microseconds, and memory idles between them. A kernel
that is launched with `launch_pdl=overlapping()` starts early. Each of its programs must call
`await_inputs` before it writes anything, or reads anything but weights and what the host has
uploaded.
"""

import functools

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def _supported() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9, 0)


@functools.cache
def overlapping() -> bool:
    return bool(_supported())


@triton.jit
def await_inputs(hold_next=False):
    """Waits until all earlier kernels have ended. The next may start meanwhile, unless held."""
    if _supported():
        if hold_next:
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        else:
            tl.extra.cuda.gdc_launch_dependents()
            tl.extra.cuda.gdc_wait()


@triton.jit
def leave_idle():
    """Takes the place of `await_inputs` in a program that ends without doing anything.

    The next kernel waits only for this one, so one program must wait for the earlier kernels.
    """
    if tl.program_id(0) == 0:
        await_inputs()
