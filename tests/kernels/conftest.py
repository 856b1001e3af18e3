import pytest
import torch

gpu = pytest.mark.gpu


def _place(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    torch.manual_seed(0)
    return torch.device(device)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def device(request):
    """Makes the default device a GPU, or the CPU, where Triton's interpreter runs the kernels."""
    with _place(request.param) as device:
        yield device


@pytest.fixture(
    params=[
        "cpu-float32",
        "cpu-float16",  # the interpreter has no bfloat16
        *(pytest.param(f"cuda-{name}", marks=gpu) for name in ("float32", "float16", "bfloat16")),
    ]
)
def dtype(request):
    """As `device`, with each type that can run there."""
    device, name = request.param.split("-")
    with _place(device):
        yield getattr(torch, name)
