import logging

import attrs
import pytest
from msgspec.structs import replace

from bulkhead.config import hardware
from bulkhead.config.hardware import Gpu, choose_backend, find_gpus, torch_cuda_version
from bulkhead.messages.config import Limits, StartError
from tests.config.conftest import H100, T4
from tests.kernels.paged_attention import heads, latents

LIMITS = Limits(
    context_length=4096, page_size=16, max_running_requests=8, prefill_tokens=512, steps_in_flight=2
)
DENSE, DEEPSEEK = heads(32, 8, 128), latents(16)
WINDOW, CHUNKS = heads(64, 8, 64, window=128, sinks=True), heads(40, 8, 128, chunk=8192)
FA2, FA3, MLA = (f"FlashInfer's {name}" for name in ("FA2", "FA3", "MLA"))


@pytest.fixture
def choose(equip, caplog):
    def choose(asked, model, *, capability=(9, 0), dtype="bfloat16", fp8_kv=False, **limits):
        gpu = attrs.evolve(H100, capability=capability)
        equip(gpu, nvcc=False, packages=("flashinfer", "flashinfer_jit_cache"))
        return choose_backend(asked, gpu, dtype, model, replace(LIMITS, **limits), fp8_kv=fp8_kv)

    caplog.set_level(logging.INFO)
    return choose


@pytest.mark.parametrize(
    ("asked", "model", "more", "said"),
    [
        ("fa3", DENSE, {}, f"decode on Triton, prefill on {FA3}"),
        ("auto", DENSE, {"capability": (8, 0)}, f"prefill on {FA2}"),
        ("flashinfer", DENSE, {"fp8_kv": True}, "prefill on Triton"),
        ("fa3", WINDOW, {}, f"prefill on {FA3}, prefill within a window on Triton"),
        ("fa3", CHUNKS, {}, f"prefill within a chunk on {FA3}"),
        ("fa3", CHUNKS, {"page_size": 7}, "prefill within a chunk on Triton"),
        ("flashmla", DEEPSEEK, {}, f"decode on {MLA}, prefill on {FA3}"),
        ("flashmla", DEEPSEEK, {"capability": (8, 0)}, f"decode on {MLA}, prefill on Triton"),
        ("auto", DEEPSEEK, {"num_draft_tokens": 8}, f"decode on Triton, prefill on {FA3}"),
        ("fa3", DEEPSEEK, {"fp8_kv": True}, f"decode on Triton, prefill on {FA3}"),
    ],
)
def test_the_kernels_in_use_are_named(choose, caplog, asked, model, more, said):
    assert choose(asked, model, **more) == "flashinfer"
    assert caplog.messages[-1].endswith(said)


@pytest.mark.parametrize(
    ("asked", "model", "more", "reason"),
    [
        ("flashmla", DENSE, {}, "MLA needs a model with latent attention"),
        ("flashmla", DEEPSEEK, {"fp8_kv": True}, "cannot read an FP8 KV cache"),
        ("flashmla", DEEPSEEK, {"dtype": "float32"}, "16-bit"),
        ("flashmla", DEEPSEEK, {"max_running_requests": 5000}, "at most 4096 running requests"),
        ("flashmla", DEEPSEEK, {"num_draft_tokens": 8}, "which speculative decoding does not keep"),
        ("flashmla", latents(256), {}, "at most 128 query heads"),
        ("flashmla", latents(16, rank=256), {}, "needs DeepSeek's latents"),
        ("fa3", DENSE, {"capability": (8, 9)}, "capability 9, and this GPU has 8.9"),
        ("fa3", DEEPSEEK, {"capability": (10, 0)}, "capability 9, and this GPU has 10.0"),
        ("fa3", DENSE, {"fp8_kv": True}, "FA3 cannot read an FP8 KV cache"),
        ("triton", latents(16, rank=1024), {}, "latents of at most 512"),
        ("triton", DEEPSEEK, {"capability": (7, 5)}, "capability 8 for latents of 512"),
        ("triton", heads(2, 1, 1024), {}, "heads of at most 512, and this model's are 1024"),
        ("auto", DENSE, {"fp8_kv": True, "capability": (8, 6)}, "needs compute capability 8.9"),
    ],
)
def test_a_choice_outside_its_domain_is_refused(choose, asked, model, more, reason):
    with pytest.raises(StartError, match=reason):
        choose(asked, model, **more)


@pytest.mark.parametrize(("rank", "backend"), [(256, "triton"), (1024, "torch")])
def test_auto_falls_back_and_says_why(choose, caplog, rank, backend):
    assert choose("auto", latents(16, rank=rank)) == backend
    assert f"using the {backend} attention backend" in caplog.text
    assert "latents" in caplog.text


@pytest.mark.parametrize("flag", ["--enable-flashmla", "--attention-backend flashmla"])
def test_both_spellings_of_flashmla_are_checked(serve, equip, flag):
    equip(H100)
    with pytest.raises(StartError, match="needs a model with latent attention"):
        serve(flag)


@pytest.mark.parametrize(("gib", "tokens"), [(16, 2048), (20, 4096), (48, 4096), (60, 8192)])
def test_the_prefill_chunk_follows_the_chosen_gpu(serve, equip, gib, tokens):
    equip(H100, Gpu(gib * 2**30, (8, 0), 13))
    assert serve("--base-gpu-id 1").limits.prefill_tokens == tokens


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("", 256),
        ("--max-running-requests 512", 256),
        ("--max-running-requests 40", 40),
        ("--cuda-graph-max-bs 9", 9),
        ("--cuda-graph-max-bs-decode 9 --attention-backend triton", 9),
        ("--disable-cuda-graph", 0),
        ("--attention-backend torch_native", 0),
        ("--device cpu", 0),
    ],
)
def test_graph_rows(serve, equip, line, rows):
    equip(H100)
    assert serve(line).executor.cuda_graph_max_bs == rows


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("", 2048),
        ("--cuda-graph-backend-prefill breakable --cuda-graph-max-bs-prefill 100", 100),
        ("--disable-prefill-cuda-graph", 0),
        ("--disable-piecewise-cuda-graph", 0),
        ("--cuda-graph-backend-prefill disabled", 0),
        ("--enforce-eager", 0),
        ("--cuda-graph-max-bs 0", 0),
        ("--device cpu", 0),
    ],
)
def test_graph_tokens(serve, equip, line, tokens):
    equip(H100)
    assert serve(line).executor.cuda_graph_max_tokens == tokens


@pytest.mark.parametrize(
    ("gpus", "saved", "dtype"),
    [
        ([], "float32", "float32"),
        ([], ..., "float32"),
        ([H100], "float32", "bfloat16"),
        ([H100], "float16", "float16"),
        ([T4], "bfloat16", "float16"),
    ],
)
def test_the_automatic_dtype(serve, equip, gpus, saved, dtype):
    equip(*gpus)
    assert serve(torch_dtype=saved).executor.dtype == dtype


@pytest.mark.parametrize(
    ("gpu", "has", "line", "reason"),
    [
        (H100, {"packages": ()}, "", "is not installed"),
        (H100, {"nvcc": False}, "", "needs nvcc"),
        (H100, {}, "--dtype fp32", "16-bit"),
        (H100, {}, '--json-model-override-args {"head_dim":96}', "are 96"),
        (T4, {}, "", "this GPU has 7.5"),
    ],
)
def test_what_keeps_flashinfer_from_running_is_said(serve, equip, caplog, gpu, has, line, reason):
    equip(gpu, **has)
    assert serve(line).executor.attention_backend == "triton"
    assert reason in caplog.text
    with pytest.raises(StartError, match=reason):
        serve(f"{line} --attention-backend flashinfer")


@pytest.mark.parametrize(
    ("compiler", "line", "reason"),
    [("no-gcc -O2", "", "no-gcc was not found"), ("", "--dtype half", "need bfloat16 or float32")],
)
def test_what_keeps_the_native_kernels_from_running_is_said(
    serve, monkeypatch, caplog, compiler, line, reason
):
    monkeypatch.setenv("CC", compiler)
    assert serve(line).executor.attention_backend == "torch"
    assert reason in caplog.text
    with pytest.raises(StartError, match=reason):
        serve(f"{line} --attention-backend native")


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ({"cuda_torch": 14}, "built for CUDA 14, and the driver runs only CUDA 13"),
        ({"compiler": False}, "needs a C compiler"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_start(serve, equip, lack, reason):
    equip(H100, **lack)
    with pytest.raises(StartError, match=f"{reason}.*--device cpu"):
        serve()
    with pytest.raises(StartError, match=reason):
        serve("--device cuda")
    assert serve("--device cpu").executor.device == "cpu"


def test_a_cpu_build_of_torch_serves_on_the_cpu_and_says_so(serve, equip, caplog):
    equip(H100, cuda_torch=None)
    assert serve().executor.device == "cpu"
    assert "not a CUDA build" in caplog.text
    with pytest.raises(StartError, match="not a CUDA build"):
        serve("--device cuda")


class Driver:
    """Stands in for libcuda with one H100. Its functions return 0 or their `statuses`."""

    def __init__(self, attributes=None, **statuses):
        self.statuses = statuses
        self.attributes = {20: 0, 75: 9, 76: 0, 102: 1, 103: 1} | (attributes or {})

    def __getattr__(self, name):
        def call(result, *arguments):
            if name == "cuGetErrorString":
                arguments[0].contents.value = b"the driver's words"
            elif name == "cuDeviceGetAttribute":
                if arguments[0] not in self.attributes:
                    return 1
                result.contents.value = self.attributes[arguments[0]]
            elif name != "cuInit":
                answers = {"cuDeviceGetCount": 1, "cuDriverGetVersion": 13020, "cuDeviceGet": 0}
                result.contents.value = answers.get(name, H100.memory_bytes)
            return self.statuses.get(name, 0)

        return call


@pytest.fixture
def install_driver(monkeypatch, equip):
    def install(cuda_torch=13, **statuses):
        equip(cuda_torch=cuda_torch)
        monkeypatch.setattr(hardware, "find_gpus", find_gpus)
        monkeypatch.setattr(hardware.ctypes, "CDLL", lambda _: Driver(**statuses))

    return install


@pytest.mark.parametrize(
    ("function", "status", "advice"),
    [
        ("cuInit", 802, "nvidia-fabricmanager"),
        ("cuInit", 803, "reboot"),
        ("cuInit", 999, "nvidia-smi"),
        ("cuDeviceGetCount", 3, "nvidia-smi"),
        ("cuDeviceTotalMem_v2", 999, "nvidia-smi"),
    ],
)
def test_a_broken_driver_stops_the_start(serve, install_driver, function, status, advice):
    install_driver(**{function: status})
    cause = rf"{function} failed with {status} \(the driver's words\); .*{advice}"
    for line in ("", "--device cuda"):
        with pytest.raises(StartError, match=cause):
            serve(line)
    assert serve("--device cpu").executor.device == "cpu"


@pytest.mark.parametrize(
    ("attributes", "cause", "holds_memory"),
    [
        ({20: 3}, "EXCLUSIVE_PROCESS", True),
        ({133: 1}, "MPS", True),
        ({102: 0}, "virtual memory management", False),
        ({103: 0, 20: 3}, "virtual memory management", False),
    ],
)
def test_a_standby_that_cannot_work_is_given_up_at_the_start(
    serve, install_driver, caplog, attributes, cause, holds_memory
):
    install_driver(attributes={133: 0})
    assert serve().supervisor.standbys == 1
    install_driver(attributes=attributes)
    config = serve()
    assert (config.supervisor.standbys, config.flags.json["standby"]) == (0, "0")
    assert config.executor.holds_memory == holds_memory
    [warning] = [line for line in caplog.messages if "no standby" in line]
    assert cause in warning


@pytest.mark.parametrize(
    ("flags", "standbys"), [("", 1), ("--dp-size 2", 0), ("--base-gpu-id 2", 1)]
)
def test_only_the_gpus_in_use_decide_about_standbys(serve, equip, flags, standbys):
    equip(H100, attrs.evolve(H100, exclusive=True), H100)
    assert serve(flags).supervisor.standbys == standbys


def test_a_driver_without_a_gpu_or_without_a_use_is_no_error(serve, install_driver):
    install_driver()
    assert find_gpus() == [H100]
    install_driver(cuInit=100)
    assert serve().executor.device == "cpu"
    install_driver(cuda_torch=None, cuInit=803)
    assert serve().executor.device == "cpu"


@pytest.mark.slow
def test_the_build_of_torch_is_read_from_its_files():
    import torch

    assert torch_cuda_version() == (torch.version.cuda and int(torch.version.cuda.split(".")[0]))


@pytest.mark.gpu
def test_gpus_are_seen_as_torch_sees_them():
    import torch

    seen = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = [(gpu.memory_bytes, gpu.capability) for gpu in find_gpus()]
    assert found == [(gpu.total_memory, (gpu.major, gpu.minor)) for gpu in seen]
    assert find_gpus()[0].driver_cuda_version >= torch_cuda_version()


@pytest.mark.parametrize(
    ("capability", "flags", "expected"),
    [
        (None, "--quantization fp8", "never"),
        ((8, 6), "--quantization fp8", "never"),
        ((8, 9), "--quantization fp8", "where-faster"),
        ((9, 0), "--quantization fp8", "where-faster"),
        ((9, 0), "--quantization fp8 --dtype float32", "never"),
        ((9, 0), "--quantization fp8 --fp8-activations never", "never"),
        ((9, 0), "", "never"),
        ((10, 0), "--quantization fp8", "never"),
        ((10, 0), "--quantization fp8 --fp8-activations where-faster", "where-faster"),
    ],
)
def test_the_choice_of_fp8_activations(serve, equip, capability, flags, expected):
    if capability:
        equip(attrs.evolve(H100, capability=capability))
    assert serve(flags).executor.fp8_activations == expected


def test_fp8_activations_need_fp8_weights_and_tensor_cores(serve, equip):
    with pytest.raises(StartError, match="always needs FP8 weights"):
        serve("--fp8-activations always")
    equip(attrs.evolve(H100, capability=(8, 0)))
    with pytest.raises(
        StartError, match=r"always needs compute capability 8\.9, and this GPU has 8"
    ):
        serve("--quantization fp8 --fp8-activations always")
