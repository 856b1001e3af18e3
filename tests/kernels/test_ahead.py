"""In a process of its own, because this one's Triton may be the interpreter."""

import os
import subprocess
import sys
import threading

import torch

from tests.kernels.stand_in import compile_for


def test_launches_only_compile_and_leave_zeros(tmp_path):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    env["MALLOC_PERTURB_"] = "1"  # so that fresh memory is not zero by chance
    done = subprocess.run([sys.executable, "-m", __name__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2
    assert "2/2" in done.stderr
    # They will be launched early, so they must wait, whatever the first GPU can do.
    assert [("griddepcontrol.wait" in x.read_text()) for x in tmp_path.glob("*/*.ptx")] == [
        True
    ] * 2


if __name__ == "__main__":
    from bulkhead.kernels.triton_ops.layers import silu_mul
    from bulkhead.kernels.triton_ops.precompile import compiling_ahead

    chosen = threading.local()

    def choose_hopper():
        chosen.capability = 90

    compile_for(lambda: getattr(chosen, "capability", 80))
    choose_hopper()
    with compiling_ahead(choose_hopper):
        for dtype in torch.float16, torch.bfloat16, torch.float16:
            assert not silu_mul(torch.ones(4, 64, dtype=dtype)).any()
